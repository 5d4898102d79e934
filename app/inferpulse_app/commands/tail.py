"""`inferpulse tail`."""

from pathlib import Path

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import Exit, print_error


@click.command(cls=common.OperatorCommand)
@common.url_option
@common.token_file_option
@click.option("--kind", "kinds", multiple=True, metavar="KIND", help="Such as request_failed.")
@click.option("--family", "families", multiple=True, metavar="FAMILY", help="Such as node.")
@click.option(
    "--request",
    "request_ids",
    multiple=True,
    metavar="ID",
    help="A request that the node knows, by any of its ids. Implies --replay.",
)
@click.option("--replay", is_flag=True, help="Start with the events that the node has kept.")
@common.json_option
def tail(
    url: str | None,
    token_file: Path | None,
    kinds: tuple[str, ...],
    families: tuple[str, ...],
    request_ids: tuple[str, ...],
    replay: bool,
    as_json: bool,
) -> Exit:
    """Follow a node's events.

    Each filter can be repeated, and an event must pass all three. After a broken connection it
    resumes where it was, and prints a gap if events are missing.
    """
    from inferpulse_app.client.node import NodeClient, with_node
    from inferpulse_app.client.stream import EventFollower, Item
    from inferpulse_app.records.schema import Gap
    from inferpulse_app.views.events import event_line, gap_line
    from inferpulse_app.views.lines import Screen, print_json
    from inferpulse_app.views.values import time_of_day

    screen = Screen()

    def show(item: Item) -> None:
        if as_json:
            print_json(item.raw)
        elif isinstance(item.value, Gap):
            screen.print([gap_line(item.value)])
        else:
            screen.print([event_line(item.value, time_of_day(item.value.time, precise=True))])

    async def follow(node: NodeClient) -> Exit:
        # The stream takes an id that it does not know, and would then stay silent for ever.
        our_ids = [
            (await node.timeline(common.check_id(any_id))).value.id for any_id in request_ids
        ]
        chosen = {"kind": kinds, "family": families, "request_id": our_ids}
        filters = {name: ",".join(wanted) for name, wanted in chosen.items() if wanted}
        await EventFollower(node, filters, replay or bool(our_ids), show, print_error).run()

    return with_node(url, token_file, follow)
