"""`inferpulse cache`."""

import time
from pathlib import Path

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import Exit


@click.command(cls=common.OperatorCommand)
@common.replicas_option
@common.token_file_option
@common.file_option("a state folder, a history file or a journal")
@common.since_option
@common.until_option
@common.tenant_option
@common.limit_option
@common.json_option
def cache(
    urls: tuple[str, ...],
    token_file: Path | None,
    files: tuple[Path, ...],
    since: str | None,
    until: str | None,
    tenant: str | None,
    limit: int,
    as_json: bool,
) -> Exit:
    """Show why prompts missed the prefix cache, and how much cache would be enough.

    It gives each tenant's reused and missed tokens, who evicted whom, which part of a prompt
    changed, and an estimate of what a cache of another size would have hit. With no range, it
    covers all the requests that history has.

    If this machine's node is down, it reads the history in the state folder.
    """
    from inferpulse_app.commands.time_range import parse_filter
    from inferpulse_app.sources.opening import Location
    from inferpulse_app.sources.totals import add_up_ended
    from inferpulse_app.views import cache as view
    from inferpulse_app.views.lines import print_json
    from inferpulse_app.views.sources import print_page, source_lines

    wanted = parse_filter(since, until, tenant, now=time.time())
    totals, group = Location(urls, token_file, files).ask(
        lambda group: add_up_ended(group, wanted), "--file reads a state folder or a journal."
    )
    if not totals.requests:
        group.refuse_if_unreadable()
    found = totals.whole.describe_cache()
    if as_json:
        print_json({**found, **group.to_json(), **totals.expiry_json()})
    else:
        footer = source_lines(group, wanted, totals.by_node, totals)
        print_page(list(view.cache_lines(found, limit)), footer, view.why_empty(found))
    group.print_warnings()
    return group.code
