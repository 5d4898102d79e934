"""The reducer: totals and standing facts, computed from events and nothing else."""

from collections.abc import Callable
from typing import Any

from inferpulse.events.catalogue import OUTCOME_KINDS
from inferpulse.events.codes import OUTCOMES
from inferpulse.events.event import Event

MAX_NOTICES = 64
_CACHE_COUNTERS = {
    "prompt_cache_restore_hit": "hits",
    "prompt_cache_restore_partial": "partial_hits",
    "prompt_cache_restore_miss": "misses",
    "prompt_cache_restore_error": "errors",
    "cache_trim": "preemptions",
    "cache_reset": "resets",
}


class State:
    def __init__(self) -> None:
        self.totals: dict[str, int] = dict.fromkeys(("received", *OUTCOMES), 0)
        self.cache: dict[str, int] = dict.fromkeys((*_CACHE_COUNTERS.values(), "evicted_blocks"), 0)
        self.cpu_fallback = False
        self.warnings: dict[str, str | None] = {}
        self.fallbacks: dict[str, str | None] = {}
        self._reducers: dict[str, Callable[[Event], Any]] = {
            "request_received": self._count_request,
            **dict.fromkeys(OUTCOME_KINDS, self._count_request),
            **dict.fromkeys(_CACHE_COUNTERS, self._count_cache),
            "cache_eviction": self._count_evictions,
            "cpu_fallback_activated": self._note_cpu_fallback,
            "warning_raised": lambda event: _keep(self.warnings, event, "key"),
            "warning_cleared": lambda event: self.warnings.pop(event.data["key"] or "", None),
            "fallback_applied": lambda event: _keep(self.fallbacks, event, "feature"),
        }

    @property
    def kinds(self) -> list[str]:
        return list(self._reducers)

    @property
    def in_flight(self) -> int:
        return self.totals["received"] - sum(self.totals[outcome] for outcome in OUTCOMES)

    def apply(self, event: Event) -> None:
        self._reducers[event.kind](event)

    def _count_request(self, event: Event) -> None:
        self.totals[OUTCOME_KINDS.get(event.kind, "received")] += 1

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
