"""One request, or the notable ones, from whichever sources have them."""

from inferpulse.companion.store.query.requests import best_first, distinct
from inferpulse.companion.store.query.selection import MAX_LISTED, Selection, search_in
from inferpulse.schema.timeline import Timeline
from inferpulse_app.records.request_lists import (
    FoundRequest,
    RequestLists,
    fetch_lists,
    merge_lists,
)
from inferpulse_app.sources.group import SourceGroup
from inferpulse_app.sources.protocol import Source


async def find_request(
    group: SourceGroup, any_id: str, wanted: Selection, limit: int
) -> FoundRequest | None:
    """With more than `limit` other attempts if there are more, so that a screen can say so."""
    is_narrowed = wanted != Selection()

    async def attempts_of(source: Source) -> list[Timeline]:
        most = min(limit + 2, MAX_LISTED)
        listed = await source.requests(search_in(wanted, any_id=any_id, limit=most))
        # A list has no events, and nothing that only an incident has kept.
        best = await source.timeline(listed[0].id if listed and is_narrowed else any_id)
        return [best, *listed] if best and wanted.matches(best) else listed

    records = [one for some in await group.ask(attempts_of) for one in some]
    found = best_first(sorted(records, key=lambda one: -len(one.events or ())), any_id)
    return FoundRequest(found[0], found[1:]) if found else None


async def session_turns(
    group: SourceGroup, session: str, wanted: Selection, limit: int
) -> list[Timeline]:
    """Newest first, with more than `limit` if there are more."""
    search = search_in(wanted, session=session, limit=min(limit + 1, MAX_LISTED))
    found = distinct(one for some in await group.ask(lambda s: s.requests(search)) for one in some)
    return sorted(found, key=lambda one: -(one.received_at or 0))


async def notable_requests(group: SourceGroup, wanted: Selection, limit: int) -> RequestLists:
    parts = await group.ask(lambda one: fetch_lists(one.requests, one.lists, wanted, limit))
    return merge_lists(parts, limit)
