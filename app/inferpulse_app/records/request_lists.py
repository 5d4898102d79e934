"""The lists of notable requests: asking for them, and merging those of several sources."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

from inferpulse.companion.store.query.requests import distinct
from inferpulse.companion.store.query.selection import MAX_LISTED, Search, Selection, search_in
from inferpulse.schema.timeline import IN_FLIGHT, NO_OUTCOME, UNFINISHED, Timeline

# An incident's requests, oldest first.
AFFECTED = "affected"
_OUTCOMES = {
    IN_FLIGHT: [IN_FLIGHT],
    UNFINISHED: [UNFINISHED],
    NO_OUTCOME: [NO_OUTCOME],
    "failed": ["failed", "timed_out"],
    # A client that gave up on a slow answer counts as cancelled.
    "slowest": ["completed", "cancelled"],
    "rejected": ["rejected"],
    AFFECTED: [],
}
_SLOWEST_FIRST = (IN_FLIGHT, "slowest")
ENDED_LISTS = ("failed", "slowest", "rejected")
HISTORY_LISTS = (IN_FLIGHT, UNFINISHED, *ENDED_LISTS)

RequestLists = dict[str, list[Timeline]]


class FoundRequest(NamedTuple):
    timeline: Timeline
    # The others with the id that was asked for, newest first.
    other_attempts: list[Timeline]


async def fetch_lists(
    search: Callable[[Search], Awaitable[list[Timeline]]],
    names: Sequence[str],
    wanted: Selection,
    limit: int,
) -> RequestLists:
    def search_for(name: str) -> Search:
        return search_in(
            wanted,
            outcomes=frozenset(_OUTCOMES[name]),
            slowest_first=name in _SLOWEST_FIRST,
            limit=MAX_LISTED if name == AFFECTED else limit,
        )

    return merge_lists([{name: await search(search_for(name)) for name in names}], limit)


def merge_lists(parts: Iterable[RequestLists], limit: int) -> RequestLists:
    """Each request once. One that ended between two queries is listed as ended."""
    merged: RequestLists = {}
    for lists in parts:
        for name, listed in lists.items():
            merged.setdefault(name, []).extend(listed)
    best = {id(one) for one in distinct(one for listed in merged.values() for one in listed)}
    for name, listed in merged.items():
        field = "duration_s" if name in _SLOWEST_FIRST else "received_at"
        kept = (one for one in listed if id(one) in best)
        ranked = sorted(kept, key=lambda one: -(getattr(one, field) or 0))
        merged[name] = (ranked[::-1] if name == AFFECTED else ranked)[:limit]
    return merged
