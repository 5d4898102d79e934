"""`inferpulse report`."""

import time
from pathlib import Path

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import Exit


@click.command(cls=common.OperatorCommand)
@click.argument(
    "arguments", metavar="[FILE]...", type=click.Path(path_type=Path, readable=False), nargs=-1
)
@click.option(
    "--url",
    "urls",
    multiple=True,
    metavar="URL",
    help="Ask this node, or every replica that the name resolves to. Repeatable.",
)
@common.token_file_option
@common.file_option("this, as FILE does")
@click.option("--incident", "incident_id", metavar="ID", help="Show this one, and not the newest.")
@common.since_option
@common.until_option
@common.tenant_option
@common.limit_option
@common.json_option
def report(
    arguments: tuple[Path, ...],
    urls: tuple[str, ...],
    token_file: Path | None,
    files: tuple[Path, ...],
    incident_id: str | None,
    since: str | None,
    until: str | None,
    tenant: str | None,
    limit: int,
    as_json: bool,
) -> Exit:
    """Show an incident, or what a range of time added up to.

    It shows the newest incident, which may be a server that was killed. With --since or --until,
    or given history or a journal, it shows delays, outcomes, percentiles and outliers.

    FILE is a state folder, a history file, an incident, a journal, or a folder of one of those.
    With no FILE and no --url it reads this machine's state folder (INFERPULSE_STATE_DIR), and no
    server needs to be running.
    """
    from inferpulse_app.commands.reporting import show_report
    from inferpulse_app.commands.time_range import parse_filter
    from inferpulse_app.sources.opening import Location

    location = Location(urls, token_file, arguments + files)
    wanted = parse_filter(since, until, tenant, now=time.time())
    return show_report(location, incident_id, wanted, limit, as_json=as_json)
