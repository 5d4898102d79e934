"""The reducer: totals, warnings and fallbacks, computed from events and nothing else."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

from inferpulse.events import codes
from inferpulse.events.bus import Bus
from inferpulse.events.catalogue import OUTCOME_KINDS
from inferpulse.events.codes import OUTCOMES, Outcome
from inferpulse.events.event import Event

MAX_NOTICES = 128
_REASONS: dict[Outcome, tuple[str, ...]] = {
    "completed": get_args(codes.FinishReason),
    "failed": get_args(codes.FailReason),
    "cancelled": get_args(codes.CancelReason),
    "timed_out": get_args(codes.TimeoutReason),
    "rejected": get_args(codes.RejectReason),
}
# Every outcome and reason that a request can end with.
OUTCOME_REASONS = [
    (outcome, reason) for outcome, some in _REASONS.items() for reason in (*some, "none")
]
_CACHE_COUNTERS = {
    "prompt_cache_restore_hit": "hits",
    "prompt_cache_restore_partial": "partial_hits",
    "prompt_cache_restore_miss": "misses",
    "prompt_cache_restore_error": "errors",
    "cache_trim": "preemptions",
    "cache_reset": "resets",
}


class RequestTotals(NamedTuple):
    received: int
    # By outcome and reason.
    ended: Counter[tuple[Outcome, str]]

    @property
    def in_flight(self) -> int:
        return self.received - self.ended.total()

    @property
    def by_outcome(self) -> dict[str, int]:
        totals: dict[str, int] = dict.fromkeys(("received", *OUTCOMES), 0)
        totals["received"] = self.received
        for (outcome, _), count in self.ended.items():
            totals[outcome] += count
        return totals


class State:
    def __init__(self, bus: Bus) -> None:
        self._received = 0
        self._ended: Counter[tuple[Outcome, str]] = Counter()
        self.cache: dict[str, int] = dict.fromkeys((*_CACHE_COUNTERS.values(), "evicted_blocks"), 0)
        self.cpu_fallback = False
        self.warnings: dict[str, str | None] = {}
        self.fallbacks: dict[str, str | None] = {}
        reducers: dict[str, Callable[[Event], Any]] = {
            "request_received": self._count_arrival,
            **dict.fromkeys(OUTCOME_KINDS, self._count_outcome),
            **dict.fromkeys(_CACHE_COUNTERS, self._count_cache),
            "cache_eviction": self._count_evictions,
            "cpu_fallback_activated": self._note_cpu_fallback,
            "warning_raised": lambda event: _keep(self.warnings, event, "key"),
            "warning_cleared": lambda event: self.warnings.pop(event.data["key"] or "", None),
            "fallback_applied": lambda event: _keep(self.fallbacks, event, "feature"),
        }
        for kind, reduce in reducers.items():
            bus.consume([kind], reduce)

    def totals(self) -> RequestTotals:
        """The caller holds the runtime's lock."""
        return RequestTotals(self._received, self._ended.copy())

    def _count_arrival(self, event: Event) -> None:
        self._received += 1

    def _count_outcome(self, event: Event) -> None:
        self._ended[OUTCOME_KINDS[event.kind], event.data["reason"] or "none"] += 1

    def _count_cache(self, event: Event) -> None:
        self.cache[_CACHE_COUNTERS[event.kind]] += 1

    def _count_evictions(self, event: Event) -> None:
        blocks = event.data["blocks"] or 0
        if blocks < 0:
            raise ValueError("a counter cannot go down")
        self.cache["evicted_blocks"] += blocks

    def _note_cpu_fallback(self, event: Event) -> None:
        self.cpu_fallback = True


def _keep(notices: dict[str, str | None], event: Event, key_field: str) -> None:
    key = event.data[key_field] or ""
    if key not in notices and len(notices) >= MAX_NOTICES:
        raise OverflowError(f"more than {MAX_NOTICES} notices")
    notices[key] = event.data["message"]
