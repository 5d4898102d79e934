"""The counts that follow from events alone."""

from inferpulse.companion.events.bus import Bus
from inferpulse.companion.restorable import Restorable
from inferpulse.schema.event import Event

_CACHE_COUNTERS = {
    "prompt_cache_restore_hit": "hits",
    "prompt_cache_restore_partial": "partial_hits",
    "prompt_cache_restore_miss": "misses",
    "prompt_cache_restore_error": "errors",
    "cache_trim": "preemptions",
    "cache_reset": "resets",
}


class State(Restorable):
    SAVED = ("cache", "cpu_fallback", "_has_seen_engine")

    def __init__(self, bus: Bus) -> None:
        self.cache: dict[str, int] = dict.fromkeys((*_CACHE_COUNTERS.values(), "evicted_blocks"), 0)
        self.cpu_fallback = self._has_seen_engine = False
        bus.consume(_CACHE_COUNTERS, self._count_cache)
        bus.consume(["cache_eviction"], self._count_evictions)
        bus.consume(["cpu_fallback_activated"], self._note_cpu_fallback)

    def known_cache_counts(
        self, *, sees_scheduler: bool, sees_engine: bool
    ) -> dict[str, int | None]:
        """A count that no hook feeds is unknown, not zero."""
        # It stays known when the worker that saw it has gone.
        self._has_seen_engine = sees_engine = sees_engine or self._has_seen_engine
        fed = {
            "evicted_blocks": sees_scheduler,
            "resets": sees_scheduler,
            "preemptions": sees_engine,
        }
        return {name: n if n or fed.get(name, True) else None for name, n in self.cache.items()}

    def _count_cache(self, event: Event) -> None:
        self.cache[_CACHE_COUNTERS[event.kind]] += 1

    def _count_evictions(self, event: Event) -> None:
        blocks = event.data["blocks"] or 0
        if blocks < 0:
            raise ValueError("a counter cannot go down")
        self.cache["evicted_blocks"] += blocks

    def _note_cpu_fallback(self, event: Event) -> None:
        self.cpu_fallback = True
