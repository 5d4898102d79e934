"""Choosing requests by id, time, node, outcome, model, tenant and duration."""

import heapq
from collections.abc import Iterable, Mapping
from typing import Any, Self

import msgspec

from inferpulse.companion.analysis.requests.record import Record

# In microseconds: the end of a range that has none.
NO_LIMIT = 2**62


class Selection(msgspec.Struct, kw_only=True):
    """Requests that were received from `since` and before `until`, in Unix seconds."""

    since: float | None = None
    until: float | None = None
    tenant: str | None = None
    # A node's name or id.
    node: str | None = None

    @property
    def has_range(self) -> bool:
        return self.since is not None or self.until is not None

    @property
    def microseconds(self) -> range:
        start = -NO_LIMIT if self.since is None else round(self.since * 1e6)
        return range(start, NO_LIMIT if self.until is None else round(self.until * 1e6))


class Search(Selection, kw_only=True):
    limit: int
    ids: frozenset[str] = frozenset()
    # Our id, the caller's or the response's.
    any_id: str | None = None
    outcomes: frozenset[str] = frozenset()
    model: str | None = None
    client_id: str | None = None
    min_duration: float = 0.0
    slowest_first: bool = False

    def rank(self, one: "Listed") -> tuple[float, float]:
        """The largest comes first."""
        return one.duration_s if self.slowest_first else one.received_at, one.received_at


class Listed(msgspec.Struct, array_like=True, gc=False):
    """A timeline that is already encoded, so that the event loop has only to copy it."""

    received_at: float
    duration_s: float
    timeline: msgspec.Raw

    @classmethod
    def of(cls, timeline: Mapping[str, Any]) -> Self:
        encoded = msgspec.Raw(msgspec.json.encode(timeline))
        return cls(timeline["received_at"], timeline["duration_s"], encoded)


class SearchResult(msgspec.Struct):
    requests: list[Listed]
    matched: int
    silent_workers: int = 0
    # The matches that history must not count again: their times of receipt in microseconds, by id.
    in_memory: dict[str, int] = {}
    problems: list[str] = []

    def as_json(self) -> dict[str, Any]:
        notes = {"silent_workers": self.silent_workers, "problems": self.problems}
        return {
            "requests": [one.timeline for one in self.requests],
            "matched": self.matched,
            **{name: value for name, value in notes.items() if value},
        }


def merge(search: Search, parts: list[SearchResult], silent_workers: int = 0) -> SearchResult:
    merged = SearchResult([], 0, silent_workers)
    for part in parts:
        merged.requests += part.requests
        merged.matched += part.matched
        merged.silent_workers += part.silent_workers
        merged.in_memory |= part.in_memory
        merged.problems += part.problems
    merged.requests = sorted(merged.requests, key=search.rank, reverse=True)[: search.limit]
    return merged


def choose(
    records: Iterable[Record], search: Search, now: float
) -> tuple[list[Record], dict[str, int]]:
    """The first `limit` in order, and all that matched as in `SearchResult.in_memory`."""
    times, matched, ranked = search.microseconds, {}, []
    for record in records:
        at = round((record.unix_offset + record.received_at) * 1e6)
        if at in times and _matches(record, search) and record.duration(now) >= search.min_duration:
            matched[record.id] = at
            slowness = record.duration(now) if search.slowest_first else 0
            # Not by `seq` alone: one worker's facts can overtake another's.
            ranked.append((slowness, record.received_at, record.events.kept[0].seq, record))
    return [record for *_, record in heapq.nlargest(search.limit, ranked)], matched


def _matches(record: Record, search: Search) -> bool:
    node = record.context.node
    return (
        (not search.ids or record.id in search.ids)
        and search.any_id in (None, record.id, record.client_id, record.response.response_id)
        and (not search.outcomes or (record.outcome or "in_flight") in search.outcomes)
        and search.model in (None, record.model)
        and search.client_id in (None, record.client_id)
        and search.tenant in (None, record.tenant)
        and search.node in (None, node.name, node.id)
    )
