"""Follows the engine's prefix cache from the prompts that it is sent: what a request will find
there, and which prefixes a better priority will want again."""

import bisect
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inferpulse.common.block_cache import BlockCache
from inferpulse.server.admission.request_policy import BANDS
from inferpulse.server.admission.ticket import Ticket

# A prefix is kept for this many times the longest that a recent one was away, and at most for the
# third figure. Until a few have come back, it is kept for the second at least.
KEPT_TIMES, FIRST_KEPT_S, MOST_KEPT_S = 3, 30.0, 300.0
# A prefix is kept if the turn that had to compute it again would take this share of its first-token
# target. A turn that has missed for want of its prefix shows that less is too much.
COSTLY_SHARE, _ALIKE = 0.9, 0.5
# A priority's prefixes are not kept once so few of them come back.
_LEAST_REUSED = 0.1
_SAMPLES, _ENOUGH_SAMPLES = 64, 8
# A later prompt continues an earlier one if it shares this much of it.
_CONTINUED_SHARE = 0.75
# Of the cache: the most that is kept for one priority, and a margin for the error of the model.
_KEPT_SHARE, _MARGIN = 0.75, 0.04
# While prefixes are kept on a guess, this share is left for what an idle engine takes.
_IDLE_SHARE = 0.45
# The most that is left for what the better priorities write themselves.
_OWN_SHARE = 0.1
_WRITES_S = 10.0
_MAX_PREFIXES = 4096
# An engine that does not give its cache's size is taken to have this much, and no more than the
# second figure is followed.
_UNKNOWN_TOKENS, _MOST_TOKENS = 1_000_000, 8_000_000
# A smaller block is taken to have this many tokens, which bounds the number of blocks.
_LEAST_BLOCK_TOKENS = 8


@dataclass(slots=True)
class _Prefix:
    band: int
    tokens: float
    # Without those that it shares with other conversations.
    own_tokens: float
    target_s: float
    left_at: float
    is_awaited: bool = True


class _Holding(NamedTuple):
    """Of a request that holds blocks."""

    unmarked_tokens: float
    own_tokens: float
    # Of the earlier turn that it continues.
    earlier_tokens: float


class _Reuse:
    """How one priority's prefixes come back."""

    def __init__(self) -> None:
        # By the mark that a prompt which continues it would have. Oldest first.
        self.awaited: dict[int, _Prefix] = {}
        self.kept_s = FIRST_KEPT_S
        self.has_come_back = False
        # The share of its target that such a turn's prefix took, and when that was.
        self.fatal_share, self.missed_at = math.inf, -math.inf
        # Older ones are not kept: they have been away too long, or the newer ones fill the cache.
        self.kept_from = -math.inf
        self.usual_gap_s = _WRITES_S
        # What its own requests have lately written, the older ones counting less.
        self.written_tokens = 0.0
        # How long each was away. `None` for one that did not come back.
        self._gaps: deque[float | None] = deque(maxlen=_SAMPLES)

    def end(self, mark: int, gap_s: float | None) -> None:
        self.awaited.pop(mark).is_awaited = False
        self._gaps.append(gap_s)
        gaps = sorted(gap for gap in self._gaps if gap is not None)
        self.has_come_back = len(gaps) > _LEAST_REUSED * len(self._gaps)
        if self.has_come_back:
            least_s = FIRST_KEPT_S if len(gaps) < _ENOUGH_SAMPLES else 0
            self.kept_s = min(max(KEPT_TIMES * gaps[-1], least_s), MOST_KEPT_S)
            self.usual_gap_s = gaps[len(gaps) // 2]
        else:
            self.kept_s = FIRST_KEPT_S if len(self._gaps) < _ENOUGH_SAMPLES else 0

    def forget_old(self, room: float, now: float) -> None:
        self.kept_from = now - self.kept_s
        self.fatal_share = self.fatal_share if now - self.missed_at < MOST_KEPT_S else math.inf
        for prefix in reversed(self.awaited.values()):
            if (room := room - prefix.own_tokens) < 0 or prefix.left_at < self.kept_from:
                self.kept_from = max(self.kept_from, prefix.left_at)
                break
        while self.awaited:
            mark, oldest = next(iter(self.awaited.items()))
            # Until any has come back, they are counted as lost as soon as they are no longer kept.
            limit_s = MOST_KEPT_S if self.has_come_back or not self.kept_s else FIRST_KEPT_S
            if now - oldest.left_at < limit_s and len(self.awaited) <= _MAX_PREFIXES:
                return
            self.end(mark, None)


class Prefixes:
    def __init__(self, prefill_s: Callable[[float], float]) -> None:
        self._prefill_s = prefill_s
        self._cache = BlockCache(_UNKNOWN_TOKENS)
        self._is_size_known, self._ticked_at = False, 0.0
        self._holding: dict[Ticket, _Holding] = {}
        # By their first mark, the newest of the waiting requests.
        self._waiting: dict[int, Ticket] = {}
        self._reuse = [_Reuse() for _ in BANDS]

    def tick(self, capacity: float, now: float) -> None:
        self._is_size_known = capacity <= _MOST_TOKENS
        self._cache.capacity = (
            min(capacity, _MOST_TOKENS) if capacity < math.inf else _UNKNOWN_TOKENS
        )
        kept, self._ticked_at = math.exp(min(self._ticked_at - now, 0) / _WRITES_S), now
        for reuse in self._reuse:
            reuse.written_tokens *= kept
            reuse.forget_old(_KEPT_SHARE * self._cache.capacity, now)

    def match(self, ticket: Ticket) -> tuple[float, float]:
        """The shares of its prompt that are cached, and that running requests hold."""
        text = ticket.request.text
        cached, held = self._cache.find(text.marks)
        return text.share_of(cached), text.share_of(held)

    def arrive(self, ticket: Ticket) -> float:
        """Returns the share of its prompt that a request which waits before it will bring."""
        text = ticket.request.text
        if not text.marks:
            return 0.0
        before, self._waiting[text.marks[0]] = self._waiting.get(text.marks[0]), ticket
        return text.share_of(_common(text.marks, before.request.text.marks)) if before else 0.0

    def stop_waiting(self, ticket: Ticket) -> None:
        if (marks := ticket.request.text.marks) and self._waiting.get(marks[0]) is ticket:
            del self._waiting[marks[0]]

    def hold(self, ticket: Ticket) -> None:
        """The app has accepted it."""
        text, reuse = ticket.request.text, self._reuse[ticket.band]
        per_byte, starts = ticket.prompt_tokens / max(text.size, 1), (0, *text.ends)
        sizes = zip(starts, text.ends, strict=False)
        self._cache.hold(
            text.marks, [max((b - a) * per_byte, _LEAST_BLOCK_TOKENS) for a, b in sizes]
        )
        self._cache.grow(grown := 0 if text.marks else ticket.prompt_tokens)
        own, earlier = ticket.prompt_tokens * (1 - ticket.matched), 0.0
        reuse.written_tokens += own + ticket.output_tokens
        for mark in reuse.awaited.keys() & text.marks if reuse.awaited else ():
            prefix = reuse.awaited[mark]
            own = min(own + prefix.own_tokens, ticket.prompt_tokens)
            earlier = max(earlier, prefix.tokens)
            reuse.end(mark, max(ticket.request.received_at - prefix.left_at, 0))
        self._holding[ticket] = _Holding(grown, own, earlier)

    def note_miss(self, ticket: Ticket, late_s: float, now: float) -> None:
        """Its first token missed its target by that much."""
        holding, target_s = self._holding.get(ticket), ticket.request.policy.targets.first_token_s
        if holding is None or target_s is None:
            return
        lost = holding.earlier_tokens - ticket.prompt_tokens * ticket.cached
        if lost > holding.earlier_tokens / 2 and (lost_s := self._prefill_s(lost)) > late_s:
            reuse = self._reuse[ticket.band]
            reuse.fatal_share, reuse.missed_at = min(reuse.fatal_share, lost_s / target_s), now

    def release(self, ticket: Ticket, now: float) -> None:
        if ticket not in self._holding:
            return
        grown, own, _ = self._holding.pop(ticket)
        request, prefix = ticket.request, None
        marks, target_s = request.text.marks, request.policy.targets.first_token_s
        if marks and target_s is not None and ticket.band != BANDS[-1]:
            awaited = self._reuse[ticket.band].awaited
            mark = marks[
                bisect.bisect_left(request.text.ends, _CONTINUED_SHARE * request.text.size)
            ]
            if (same := awaited.pop(mark, None)) is not None:
                same.is_awaited = False
            prefix = awaited[mark] = _Prefix(ticket.band, ticket.prompt_tokens, own, target_s, now)
        self._cache.grow(outputs := request.progress.outputs())
        self._cache.release(marks, grown + outputs, prefix)

    def spare_tokens(
        self, band: int, wanted: float, behind_s: float, *, is_idle: bool, is_urgent: bool
    ) -> float:
        """How many tokens can be written before a better priority loses a prefix that is kept for
        it. The count stops at `wanted`. A turn may wait `behind_s` for another prompt. An idle
        engine waits for no prefix on a guess."""
        kept = {
            number: reuse
            for number, reuse in enumerate(self._reuse[:band])
            if reuse.awaited and reuse.kept_s and (reuse.has_come_back or not is_idle)
        }
        if not kept or not self._is_size_known:
            return math.inf
        # Their own requests will write too, before the oldest prefix is used again.
        own = sum(r.written_tokens * (1 + r.usual_gap_s / _WRITES_S) for r in kept.values())
        share = min(own / self._cache.capacity, _OWN_SHARE)
        if not any(reuse.has_come_back for reuse in kept.values()):
            share = _IDLE_SHARE
        spare = -(_MARGIN + share) * self._cache.capacity
        passed = None
        for tokens, prefix in self._cache.next_evicted():
            if prefix is not None and prefix is not passed:
                reuse, passed = kept.get(prefix.band), prefix
                is_due = reuse and prefix.is_awaited and prefix.left_at > reuse.kept_from
                if is_due and self._is_costly(prefix, behind_s, is_urgent=is_urgent):
                    return spare
            if (spare := spare + tokens) >= wanted:
                break
        return math.inf

    def _is_costly(self, prefix: _Prefix, behind_s: float, *, is_urgent: bool) -> bool:
        share = self._prefill_s(prefix.tokens) / prefix.target_s
        has_missed = share >= _ALIKE * self._reuse[prefix.band].fatal_share and not is_urgent
        return has_missed or share + behind_s / prefix.target_s >= COSTLY_SHARE


def _common(one: Sequence[int], other: Sequence[int]) -> int:
    """Their leading marks that are equal. Once two differ, so do all that follow."""
    places = range(min(len(one), len(other)))
    return bisect.bisect_left(places, True, key=lambda place: one[place] != other[place])
