"""`inferpulse usage`."""

import sys
import time
from pathlib import Path

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import CommandError, Exit, print_error


@click.command(cls=common.OperatorCommand)
@common.replicas_option
@common.token_file_option
@common.file_option("a state folder, a history file or a journal")
@common.since_option
@common.until_option
@common.tenant_option
@click.option(
    "--by",
    multiple=True,
    metavar="NAMES",
    help="A column for each, of tenant, model, day, month, outcome and node.  [tenant]",
)
@click.option(
    "--price",
    multiple=True,
    metavar="PRICES",
    help="Add a cost, as in input=2,cached=0.2,output=10,gpu_hour=4. Tokens are by the million.",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Write the rows here, as a CSV file that Excel opens.",
)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@common.json_option
def usage(
    urls: tuple[str, ...],
    token_file: Path | None,
    files: tuple[Path, ...],
    since: str | None,
    until: str | None,
    tenant: str | None,
    by: tuple[str, ...],
    price: tuple[str, ...],
    output: Path | None,
    as_csv: bool,
    as_json: bool,
) -> Exit:
    """Show each tenant's requests, tokens, GPU seconds and energy.

    With no range, the totals are of all that history has. GPU seconds and energy are allocations:
    each step's time is shared among its requests by a model of what each added to it. UNCOUNTED is
    the number of requests whose tokens are not known, and so are missing from the sums.

    If this machine's node is down, it reads the history in the state folder.
    """
    if output is not None and str(output) == "-":
        output, as_csv = None, True
    if as_csv and as_json:
        raise CommandError(Exit.USAGE, "Give --csv or --json, not both.")
    from inferpulse.companion.store.query.usage import Grouping
    from inferpulse.schema.usage import parse_dimensions
    from inferpulse_app.commands.time_range import local_calendar, parse_filter
    from inferpulse_app.records.prices import Prices
    from inferpulse_app.sources.opening import Location
    from inferpulse_app.sources.totals import add_up_usage
    from inferpulse_app.views import usage as view
    from inferpulse_app.views.lines import print_json
    from inferpulse_app.views.sources import print_page, source_lines

    wanted = parse_filter(since, until, tenant, now=(now := time.time()))
    names = common.parse_option("--by", ",".join(by or ["tenant"]), parse_dimensions)
    grouping = (
        Grouping(names, local_calendar(now)) if {"day", "month"} & {*names} else Grouping(names)
    )
    prices = common.parse_option("--price", ",".join(price), Prices.parse) if price else None
    totals, group = Location(urls, token_file, files).ask(
        lambda group: add_up_usage(group, wanted, grouping), "--file reads a state folder."
    )
    if not totals.whole.tenants:
        group.refuse_if_unreadable()
    tables = totals.whole, *totals.by_node.values()
    lacks_cost = prices is not None and sum(map(prices.apply, tables)) > 0
    columns = view.Columns(names, has_cost=prices is not None)
    if output is not None:
        common.write_output(output, columns.csv(totals.whole, "\r\n").encode("utf-8-sig"))
    if as_json:
        origin = group.to_json()
        print_json({**totals.to_json(with_nodes=bool(origin)), **origin})
    elif as_csv and output is None:
        sys.stdout.buffer.write(columns.csv(totals.whole, "\n").encode())
        if group.labels.several:
            answered = [one.title for one in group.replicas if one.state]
            print_error(f"Added up: {', '.join([*answered, *map(str, group.paths)])}.")
    else:
        lines = columns.lines(totals) if output is None else columns.receipt(totals.whole, output)
        print_page(list(lines), source_lines(group, wanted, totals.nodes), view.NO_USAGE)
    group.print_warnings()
    for note in [view.ROUNDED] * totals.rounded + [view.COST_IS_SHORT] * lacks_cost:
        print_error(note)
    return group.code
