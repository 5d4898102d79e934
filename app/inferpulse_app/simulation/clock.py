"""Simulated time, which jumps from one event to the next."""

import itertools
import math
from collections.abc import Callable
from heapq import heappop, heappush

Action = Callable[[], object]


class EventClock:
    """The engine's own events are kept apart, so that it can ask when anything else happens."""

    def __init__(self) -> None:
        self.now = self._end = 0.0
        self._events: list[tuple[float, int, Action]] = []
        self._of_engine: list[tuple[float, int, Action]] = []
        self._order = itertools.count()

    @property
    def quiet_until(self) -> float:
        """The next event that is not the engine's, or the end, after which one may be added."""
        return min(self._events[0][0], self._end) if self._events else self._end

    def later(self, seconds: float, action: Action) -> None:
        heappush(self._events, (self.now + seconds, next(self._order), action))

    def for_engine(self, at: float, action: Action) -> None:
        heappush(self._of_engine, (at, next(self._order), action))

    def run(self, seconds: float = math.inf, after_each: Action | None = None) -> None:
        """For that long, or until nothing is left to happen."""
        self._end = end = self.now + seconds
        events, of_engine = self._events, self._of_engine
        while (
            heap := events if not of_engine or (events and events[0] < of_engine[0]) else of_engine
        ):
            if heap[0][0] > end:
                break
            self.now, _, action = heappop(heap)
            action()
            if after_each is not None:
                after_each()
        if end < math.inf:
            self.now = end
