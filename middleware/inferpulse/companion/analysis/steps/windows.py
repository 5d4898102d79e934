"""Engine steps as aggregates over N steps: a record of each would cost more than the step."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

MAX_WINDOWS = 64


class StepTimes(NamedTuple):
    """Of the steps whose length is known. The first after an idle spell may not be."""

    steps: int
    total_s: float
    min_s: float
    max_s: float

    def plus(self, other: "StepTimes | None") -> "StepTimes":
        if other is None:
            return self
        shortest, longest = min(self.min_s, other.min_s), max(self.max_s, other.max_s)
        return StepTimes(self.steps + other.steps, self.total_s + other.total_s, shortest, longest)


class StepWindow(NamedTuple):
    ended_at: float
    steps: int
    times: StepTimes | None
    mean_running: float | None


class StepWindows:
    def __init__(self, size: int) -> None:
        self._closed: deque[StepWindow] = deque(maxlen=MAX_WINDOWS)
        self._size = size
        self._steps = self._running_sum = self._running_steps = 0
        self._times: StepTimes | None = None

    def take_closed(self) -> list[StepWindow]:
        return [self._closed.popleft() for _ in range(len(self._closed))]

    def add(self, now: float, steps: int, durations: Sequence[float], running: int | None) -> None:
        """Steps come in batches, so a window closes at the first report that fills it."""
        self._steps += steps
        if durations:
            times = StepTimes(len(durations), sum(durations), min(durations), max(durations))
            self._times = times.plus(self._times)
        if running is not None:
            self._running_sum += running * steps
            self._running_steps += steps
        if self._steps >= self._size:
            running_mean = self._running_sum / self._running_steps if self._running_steps else None
            self._closed.append(StepWindow(now, self._steps, self._times, running_mean))
            self._steps = self._running_sum = self._running_steps = 0
            self._times = None
