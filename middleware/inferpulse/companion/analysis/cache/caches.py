"""Holds each rank's cache, and sorts every prompt's tokens into the five counts."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from inferpulse.companion.analysis.cache.conversations import Change, Conversations
from inferpulse.companion.analysis.cache.rank_cache import DOUBT_S, Found, Missed, RankCache
from inferpulse.companion.analysis.requests.prompt_cache import MissKind, Span
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.schema.cache import (
    CacheReport,
    CacheShape,
    Cleared,
    Evicted,
    LookedUp,
    OtherReason,
    Released,
)
from inferpulse.schema.facts import CacheUsed
from inferpulse.schema.kinds.kv_cache import CacheEviction
from inferpulse.schema.timeline import Cache

# Of the calls on a `PrefixCache`, which are applied four times a second.
MAX_WAITING = 16_384

# The engine's id, and the rank's number in it.
RankId = tuple[str, int]


class Asker(NamedTuple):
    """Whose sequence a lookup is for."""

    record: Record | None = None
    tenant: str | None = None
    # The sequence's place among the request's, and which of its prompts it has.
    place: int = 0
    prompt: int = 0


class Caches:
    """For one thread at a time, but for `note`. None of it outlives the companion."""

    def __init__(self, find: Callable[[str], Record | None]) -> None:
        self._find = find
        self._ranks: dict[RankId, RankCache] = {}
        self._conversations = Conversations()
        # `None` in place of calls that were lost.
        self._waiting: deque[tuple[RankId, float, CacheUsed | None]] = deque()
        self._doubt_until = -math.inf
        self._last_lookup = 0

    def note(self, engine: str, fact: CacheUsed) -> None:
        if (waiting := len(self._waiting)) <= MAX_WAITING:
            self._waiting.append(
                ((engine, fact.rank), fact.at, fact if waiting < MAX_WAITING else None)
            )

    def note_lost(self, engine: str, at: float) -> None:
        self._waiting.extend((rank, at, None) for rank in list(self._ranks) if rank[0] == engine)

    def apply_noted(self) -> None:
        while self._waiting:
            rank, at, fact = self._waiting.popleft()
            if fact is None:
                self.lose(rank, at)
                continue
            record = None if fact.request is None else self._find(fact.request)
            sequence = record and record.engine.sequences.get(fact.index)
            prompt = sequence.prompt if sequence else fact.index
            self.apply(
                rank,
                fact.report,
                Asker(record, record.tenant if record else None, fact.index, prompt),
            )

    def apply(self, rank: RankId, report: CacheReport, asker: Asker) -> None:
        """The report's time is ours."""
        match report:
            case LookedUp():
                self._look_up(self._cache_of(rank, report.shape), report, asker)
            case Evicted():
                self._cache_of(rank, report.shape).note_evicted(report)
            case Released() if rank in self._ranks:
                self._ranks[rank].release(report)
            case Cleared() if rank in self._ranks:
                self._ranks[rank].clear(report.at)

    def lose(self, rank: RankId, at: float) -> None:
        if rank in self._ranks:
            self._ranks[rank].lose(at)

    def start_late(self, at: float) -> None:
        """The caches hold what a companion before this one saw."""
        self._doubt_until = at + DOUBT_S

    def drop(self, engine: str) -> None:
        self._ranks = {rank: cache for rank, cache in self._ranks.items() if rank[0] != engine}

    def take_evictions(self) -> list[CacheEviction]:
        return [event for cache in self._ranks.values() for event in cache.take_evictions()]

    def _cache_of(self, rank: RankId, shape: CacheShape) -> RankCache:
        if (cache := self._ranks.get(rank)) is None:
            cache = self._ranks[rank] = RankCache(shape, self._doubt_until)
        return cache

    def _look_up(self, cache: RankCache, report: LookedUp, asker: Asker) -> None:
        record = asker.record
        # From the time, so that a companion which replaces this one goes on with higher numbers.
        number = self._last_lookup = max(self._last_lookup + 1, int(report.at * 1000))
        if record and record.cache and record.cache.has(asker.prompt):
            cache.look_up(report, asker.tenant, len(self._ranks), record.cache.lookup)
            return
        found = cache.look_up(report, asker.tenant, len(self._ranks), number)
        if record is None:
            return
        record.open_cache().note_origin(number, found.shared)
        others = [one for one in self._ranks.values() if one is not cache and one.key_id]
        matches = (one.memory.match(report.marks) for one in others)
        seen = max([found.seen, *(stretches[-1].end for stretches in matches if stretches)])
        # Why the rest of the prompt cannot be called new.
        unsure: OtherReason | None = "forgotten" if found.is_forgotten else None
        if any(one.key_id != report.key_id for one in others):
            unsure = "other_rank"
        change = None
        if (outline := record.take_outline()) is not None:
            scope = record.tenant, record.http.requested_model, report.namespace
            sizes = report.prompt_tokens, seen
            change = self._conversations.follow(scope, record.session, outline, *sizes)
        if unsure is not None:
            change = None
        elif found.is_doubtful and change is None:
            unsure = "forgotten"
        parts = list(_parts(found, seen, change, unsure, report.prompt_tokens))
        spans = [span for span, _ in parts]
        record.open_cache().add(
            asker.prompt, asker.place, _counts(report, found, change, parts), spans
        )


def _parts(
    found: Found, seen: int, change: Change | None, unsure: OtherReason | None, size: int
) -> Iterator[tuple[Span, OtherReason | None]]:
    """All the tokens that were not reused, in order."""
    for start, end, reason, _ in (*found.missed, Missed(found.seen, seen, "other_rank")):
        yield Span(start, end, "other" if reason else "evicted"), reason
    if change is not None:
        kind: MissKind = "changed" if change.part else "other"
        yield Span(seen, seen := seen + change.tokens, kind), None if change.part else "template"
    yield Span(seen, size, "other" if unsure else "new"), unsure


def _counts(
    report: LookedUp,
    found: Found,
    change: Change | None,
    parts: list[tuple[Span, OtherReason | None]],
) -> Cache:
    counts, reasons = Counter[str](), Counter[str]()
    for (start, end, kind), reason in parts:
        counts[kind] += end - start
        if reason and end > start:
            reasons[reason] += end - start
    ago = None if found.evicted_at is None else round(max(report.at - found.evicted_at, 0), 3)
    return Cache(
        reused=report.cached_tokens,
        new=counts["new"],
        evicted=counts["evicted"],
        changed=counts["changed"],
        other=counts["other"],
        changed_at=change.part if change else None,
        other_reason=max(reasons, key=reasons.__getitem__, default=None),
        evicted_by=found.evicted_by,
        evicted_ago_s=ago,
        capacity_tokens=report.shape.capacity_tokens,
        reused_by_size=found.reused_by_size,
    )
