"""`inferpulse explain`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import CommandError, Exit

if TYPE_CHECKING:
    from inferpulse_app.client.node import NodeClient
    from inferpulse_app.records.overview import Overview
    from inferpulse_app.records.schema import Parsed, RequestLists, Timeline


@click.command(cls=common.OperatorCommand)
@click.argument("any_id", metavar="[ID]", required=False)
@common.url_option
@common.token_file_option
@click.option(
    "--file",
    type=click.Path(path_type=Path, readable=False),
    metavar="PATH",
    help="Read a journal file, a journal folder or an incident, and not a node.",
)
@click.option("--events", "with_events", is_flag=True, help="Also list the request's events.")
@common.tenant_option
@common.limit_option
@common.json_option
def explain(
    any_id: str | None,
    url: str | None,
    token_file: Path | None,
    file: Path | None,
    with_events: bool,
    tenant: str | None,
    limit: int,
    as_json: bool,
) -> Exit:
    """Show where a request's time went, or a whole node's.

    ID is the x-pulse-request-id response header, the client's X-Request-Id, or the response's id.
    With no ID it says where the recent requests' time went and who cost others most, and lists
    the slowest, failed, rejected and unfinished ones, each with its explanation.
    """
    if file is not None and url is not None:
        raise CommandError(Exit.USAGE, "Give --file or --url, not both.")
    if any_id is not None and tenant is not None:
        raise CommandError(Exit.USAGE, "Give an ID or --tenant, not both.")
    from inferpulse_app.records.overview import overview_json
    from inferpulse_app.records.schema import lists_json
    from inferpulse_app.views.lines import Screen, line, print_json
    from inferpulse_app.views.overview import overview_lines
    from inferpulse_app.views.requests import list_lines, timeline_lines

    screen = Screen()
    if any_id is None:
        overview, lists = _notable(url, token_file, file, limit, tenant)
        if as_json:
            print_json({**lists_json(lists), "overview": overview_json(overview)})
        else:
            lines = [*overview_lines(overview), *list_lines(lists)]
            screen.print(lines[1:] or [line("There are no requests to show.")])
        return Exit.OK
    found = _find(url, token_file, file, common.check_id(any_id))
    if as_json:
        print_json(found.raw)
    else:
        screen.print(timeline_lines(found.value, screen.width, with_events=with_events))
    return Exit.OK


def _notable(
    url: str | None, token_file: Path | None, file: Path | None, limit: int, tenant: str | None
) -> "tuple[Overview | None, RequestLists]":
    if file is not None:
        from inferpulse_app.records.queries import notable_in_file

        return notable_in_file(file, limit, tenant)
    from inferpulse_app.client.node import with_node
    from inferpulse_app.client.snapshot import notable_requests, recent_overview

    async def ask(node: "NodeClient") -> "tuple[Overview | None, RequestLists]":
        overview = await recent_overview(node, limit, tenant)
        return overview, await notable_requests(node, limit, tenant)

    return with_node(url, token_file, ask)


def _find(
    url: str | None, token_file: Path | None, file: Path | None, any_id: str
) -> "Parsed[Timeline]":
    if file is not None:
        from inferpulse_app.records.queries import find_in_file

        return find_in_file(file, any_id)
    from inferpulse_app.client.node import NodeError, with_node

    try:
        return with_node(url, token_file, lambda node: node.timeline(any_id))
    except NodeError as failure:
        if failure.code is Exit.NOT_FOUND or failure.connection_refused:
            failure.message += " --file reads a journal or an incident."
        raise
