"""Simulated time, which jumps from one event to the next."""

import heapq
import itertools
import math
from collections.abc import Callable


class EventClock:
    def __init__(self) -> None:
        self.now = self._end = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    @property
    def next_at(self) -> float:
        return self._events[0][0] if self._events else math.inf

    @property
    def second_at(self) -> float:
        """Of the event after the next, or of the run's end, when the caller may add one."""
        return min([self._end, *(event[0] for event in self._events[1:3])])

    def later(self, seconds: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def run(self, seconds: float, after_each: Callable[[], object] | None = None) -> None:
        self._end = end = self.now + seconds
        while self.next_at <= end:
            self.now, _, action = heapq.heappop(self._events)
            action()
            if after_each is not None:
                after_each()
        self.now = end
