"""`inferpulse explain`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import CommandError, Exit

if TYPE_CHECKING:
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
@common.limit_option
@common.json_option
def explain(
    any_id: str | None,
    url: str | None,
    token_file: Path | None,
    file: Path | None,
    with_events: bool,
    limit: int,
    as_json: bool,
) -> Exit:
    """Show where a request's time went, or list slow and failed ones.

    ID is the x-pulse-request-id response header, the client's X-Request-Id, or the response's id.
    With no ID it lists the slowest, failed, rejected and unfinished requests, each with its
    explanation.
    """
    if file is not None and url is not None:
        raise CommandError(Exit.USAGE, "Give --file or --url, not both.")
    from inferpulse_app.records.schema import lists_json
    from inferpulse_app.views.lines import Screen, line, print_json
    from inferpulse_app.views.requests import list_lines, timeline_lines

    screen = Screen()
    if any_id is None:
        lists = _notable(url, token_file, file, limit)
        if as_json:
            print_json(lists_json(lists))
        else:
            screen.print(list(list_lines(lists))[1:] or [line("There are no requests to show.")])
        return Exit.OK
    found = _find(url, token_file, file, common.check_id(any_id))
    if as_json:
        print_json(found.raw)
    else:
        screen.print(timeline_lines(found.value, screen.width, with_events=with_events))
    return Exit.OK


def _notable(
    url: str | None, token_file: Path | None, file: Path | None, limit: int
) -> "RequestLists":
    if file is not None:
        from inferpulse_app.records.queries import notable_in_file

        return notable_in_file(file, limit)
    from inferpulse_app.client.node import with_node
    from inferpulse_app.client.snapshot import notable_requests

    return with_node(url, token_file, lambda node: notable_requests(node, limit))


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
