"""Energy for each output token, over a sliding window."""

from collections import deque
from typing import NamedTuple

WINDOW_S = 60.0


class _Sample(NamedTuple):
    at: float
    joules: float
    tokens: int
    uncounted: int


class EnergyPerToken:
    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque()
        self._joules: float | None = None

    def add(self, now: float, joules: float | None, tokens: int, uncounted: int) -> None:
        """Running totals. `uncounted` is of requests that produced an unknown number of tokens."""
        samples = self._samples
        if joules is None or (
            samples and (joules < samples[-1].joules or uncounted != samples[-1].uncounted)
        ):
            samples.clear()
        # The counter is read seldom. An old count must not be set against newer tokens.
        if joules is not None and joules != self._joules:
            samples.append(_Sample(now, joules, tokens, uncounted))
        self._joules = joules
        while samples and now - samples[0].at > WINDOW_S:
            samples.popleft()

    @property
    def joules(self) -> float | None:
        if not self._samples or (tokens := self._samples[-1].tokens - self._samples[0].tokens) <= 0:
            return None
        return (self._samples[-1].joules - self._samples[0].joules) / tokens
