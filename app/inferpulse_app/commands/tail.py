"""`inferpulse tail`."""

from pathlib import Path

import click

from inferpulse_app.commands import common
from inferpulse_app.exits import CommandError, Exit, print_error


@click.command(cls=common.OperatorCommand)
@common.replicas_option
@common.token_file_option
@click.option("--kind", "kinds", multiple=True, metavar="KIND", help="Such as request_failed.")
@click.option("--family", "families", multiple=True, metavar="FAMILY", help="Such as node.")
@click.option(
    "--request",
    "request_ids",
    multiple=True,
    metavar="ID",
    help="A request that a node knows, by any of its ids. Implies --replay.",
)
@click.option("--replay", is_flag=True, help="Start with the events that each node has kept.")
@common.json_option
def tail(
    urls: tuple[str, ...],
    token_file: Path | None,
    kinds: tuple[str, ...],
    families: tuple[str, ...],
    request_ids: tuple[str, ...],
    replay: bool,
    as_json: bool,
) -> Exit:
    """Follow nodes' events.

    Each filter can be repeated, and an event must pass all three. After a broken connection it
    resumes where it was, and prints a gap if events are missing.
    """
    import asyncio

    from inferpulse.companion.store.query.selection import Selection
    from inferpulse_app.client.fleet import Fleet
    from inferpulse_app.client.following import EventFollower
    from inferpulse_app.client.replicas import Replica
    from inferpulse_app.client.stream import Item
    from inferpulse_app.records.schema import Gap
    from inferpulse_app.sources.group import SourceGroup
    from inferpulse_app.sources.requests import find_request
    from inferpulse_app.views.events import event_line, gap_line
    from inferpulse_app.views.lines import Screen, print_json
    from inferpulse_app.views.values import time_of_day

    screen, any_ids = Screen(), [common.check_id(any_id) for any_id in request_ids]

    async def our_id(group: SourceGroup, any_id: str) -> str:
        """The stream takes an id that it does not know, and would then stay silent for ever."""
        if (found := await find_request(group, any_id, Selection(), 0)) is None:
            raise group.not_found("request", any_id)
        timeline = found.timeline
        if not timeline.events or timeline.node_id not in group.labels.by_id:
            message = f"The events of {any_id!r} are no longer kept. `inferpulse explain` shows it."
            raise CommandError(Exit.NOT_FOUND, message)
        return timeline.id

    async def follow() -> Exit:
        def show(item: Item, replica: Replica) -> None:
            if as_json:
                named = {"node": replica.label} if follower.has_seen_several else {}
                print_json({**item.raw, **named})
            elif isinstance(item.value, Gap):
                screen.print([gap_line(item.value, replica.label)])
            else:
                when = time_of_day(item.value.time, precise=True)
                screen.print([event_line(item.value, when, node=replica.label)])

        async with Fleet(urls, token_file) as fleet:
            group = SourceGroup(await fleet.identify_all())
            our_ids = [await our_id(group, any_id) for any_id in any_ids]
            chosen = {"kind": kinds, "family": families, "request_id": our_ids}
            filters = {name: ",".join(wanted) for name, wanted in chosen.items() if wanted}
            follower = EventFollower(fleet, filters, replay or bool(our_ids), show, print_error)
            await follower.run()

    return asyncio.run(follow())
