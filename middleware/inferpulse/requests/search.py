"""Choosing requests by id, outcome, model, client, tenant and duration."""

import heapq
from collections.abc import Iterable
from typing import Any

import msgspec

from inferpulse.requests.record import Record


class Search(msgspec.Struct):
    limit: int
    ids: frozenset[str] = frozenset()
    outcomes: frozenset[str] = frozenset()
    model: str | None = None
    client_id: str | None = None
    tenant: str | None = None
    min_duration: float = 0.0
    slowest_first: bool = False


class SearchResult(msgspec.Struct, omit_defaults=True):
    requests: list[dict[str, Any]]
    matched: int
    silent_workers: int = 0


def choose(records: Iterable[Record], search: Search, now: float) -> tuple[list[Record], int]:
    """The first `limit` in order, and how many matched."""
    matching = [
        record
        for record in records
        if (not search.ids or record.id in search.ids)
        and (not search.outcomes or (record.outcome or "in_flight") in search.outcomes)
        and search.model in (None, record.model)
        and search.client_id in (None, record.client_id)
        and search.tenant in (None, record.tenant)
        and record.duration(now) >= search.min_duration
    ]
    chosen = heapq.nlargest(
        search.limit,
        matching,
        lambda r: (r.duration(now) if search.slowest_first else 0, r.events.kept[0].seq),
    )
    return chosen, len(matching)
