"""`inferpulse explain`."""

import time
from pathlib import Path

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import CommandError, Exit


@click.command(cls=common.OperatorCommand)
@click.argument("any_id", metavar="[ID]", required=False)
@common.replicas_option
@common.token_file_option
@common.file_option("a state folder, a history file, a journal or an incident")
@click.option("--events", "with_events", is_flag=True, help="Also list the request's events.")
@click.option("--session", metavar="NAME", help="List that session's turns, and their cache use.")
@common.since_option
@common.until_option
@common.tenant_option
@common.limit_option
@common.json_option
def explain(
    any_id: str | None,
    urls: tuple[str, ...],
    token_file: Path | None,
    files: tuple[Path, ...],
    with_events: bool,
    session: str | None,
    since: str | None,
    until: str | None,
    tenant: str | None,
    limit: int,
    as_json: bool,
) -> Exit:
    """Show where a request's time went, or that of many.

    ID is the x-pulse-request-id response header, the caller's request id (X-Request-Id), or the
    response's id. If several requests have it, the newest is shown and the others are listed.

    With no ID it says where the time went and who cost others most, and lists the slowest, failed,
    rejected and unfinished requests, each with its explanation.

    If this machine's node is down, it reads the history in the state folder.
    """
    from inferpulse_app.commands.explaining import explain_many, explain_one, explain_session
    from inferpulse_app.commands.time_range import parse_filter
    from inferpulse_app.sources.opening import Location

    location, wanted = (
        Location(urls, token_file, files),
        parse_filter(since, until, tenant, now=time.time()),
    )
    if session is not None:
        if any_id is not None:
            raise CommandError(Exit.USAGE, "Give an ID or --session, not both.")
        return explain_session(
            location, common.check_id(session, "session"), wanted, limit, as_json=as_json
        )
    if any_id is None:
        return explain_many(location, wanted, limit, as_json=as_json)
    any_id = common.check_id(any_id)
    return explain_one(location, any_id, wanted, limit, with_events=with_events, as_json=as_json)
