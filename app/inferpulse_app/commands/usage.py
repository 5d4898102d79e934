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
@common.file_option("a state folder or a history file")
@common.since_option
@common.until_option
@common.tenant_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@common.json_option
def usage(
    urls: tuple[str, ...],
    token_file: Path | None,
    file: Path | None,
    since: str | None,
    until: str | None,
    tenant: str | None,
    as_csv: bool,
    as_json: bool,
) -> Exit:
    """Show each tenant's requests, tokens, GPU seconds and energy.

    With no range, the totals are of all that history has. GPU seconds and energy are allocations:
    each step's time is shared among its requests by a model of what each added to it. UNCOUNTED is
    the number of requests whose tokens are not known, and so are missing from the sums.

    If this machine's node is down, it reads the history in the state folder.
    """
    if as_csv and as_json:
        raise CommandError(Exit.USAGE, "Give --csv or --json, not both.")
    common.refuse_file_with_url("--file", file, urls)
    from inferpulse_app.commands.time_range import parse_filter
    from inferpulse_app.records.files import holds_history, translate_read_errors
    from inferpulse_app.sources.opening import Location
    from inferpulse_app.sources.totals import add_up_usage
    from inferpulse_app.views.lines import print_json
    from inferpulse_app.views.sources import print_page, source_lines
    from inferpulse_app.views.usage import usage_lines, write_csv

    wanted = parse_filter(since, until, tenant, now=time.time())
    if file is not None and not holds_history(file):
        with translate_read_errors(file):
            file.stat()
        raise CommandError(Exit.BAD_FILE, f"{file} holds no history, which is where usage is kept.")
    totals, group = Location(urls, token_file, file).ask(
        lambda group: add_up_usage(group, wanted), "--file reads a state folder."
    )
    if not totals.tenants:
        group.refuse_if_unreadable()
    if as_json:
        origin = group.to_json()
        print_json({**totals.to_json(with_nodes=bool(origin)), **origin})
    elif as_csv:
        write_csv(totals.tenants, sys.stdout)
        if group.labels.several:
            print_error(f"Added up: {', '.join(r.title for r in group.replicas if r.state)}.")
    else:
        footer = source_lines(group, wanted, totals.by_node)
        print_page(list(usage_lines(totals)), footer, "There is no usage to show.")
    group.print_warnings()
    if totals.rounded:
        print_error(
            "An end of the range falls inside an old total, whose requests are no longer kept. "
            "That total is counted whole, or not at all."
        )
    return group.code
