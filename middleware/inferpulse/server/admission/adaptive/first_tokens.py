"""Finds how many requests a server runs at once, where all that can be seen is its first tokens."""

import math
import statistics
from collections import deque

_SAMPLES = 32
# A first token is overdue at this many times the fastest for its size, and this much more.
_OVERDUE_FACTOR, _OVERDUE_S = 3, 0.1
# With none overdue for this long, the limit is raised: later, if it has been found twice.
_CALM_S, _CONFIRMED_CALM_S = 2.0, 30.0
# A limit was wrong if this many times as many streams have run.
_DISPROVED = 1.25


class FirstTokenTimes:
    """From release to the first token."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)
        self._fastest = self._usual = (0.0, 0.0)

    def __bool__(self) -> bool:
        return bool(self._samples)

    def add(self, tokens: float, seconds: float) -> None:
        """One that was overdue waited in the server, so it is kept only as somewhat slow. The
        usual time can then still follow a server that has really slowed."""
        self._samples.append((tokens, min(seconds, self.overdue_after(tokens))))
        self._fastest = min(s for _, s in self._samples), min(s / n for n, s in self._samples)
        sizes, times = zip(*self._samples, strict=True)
        slope = 0.0
        if max(sizes) > 2 * min(sizes):
            slope = max(statistics.linear_regression(sizes, times).slope, 0)
        self._usual = statistics.median(s - slope * n for n, s in self._samples), slope

    def usual_s(self, tokens: float) -> float:
        return max(self._usual[0] + self._usual[1] * tokens, self._fastest[0])

    def overdue_after(self, tokens: float) -> float:
        if not self._samples:
            return math.inf
        return _OVERDUE_FACTOR * (self._fastest[0] + self._fastest[1] * tokens) + _OVERDUE_S


class ObservedSlots:
    """While a first token is overdue the server is full, so what streams then is what fits."""

    def __init__(self) -> None:
        self.slots: float | None = None
        self._is_full = False
        self._changed_at = self._used_at = 0.0
        self._calm_s = _CALM_S
        self._raise_by = 1
        # The most that have streamed at once since then.
        self._reached = 0.0
        # The limit, each of the last two times that the server was full.
        self._found = self._found_before = -math.inf

    def observe(self, now: float, streaming: float, *, is_overdue: bool, is_limiting: bool) -> None:
        self._reached = max(self._reached, streaming)
        self._used_at = now if is_overdue or is_limiting else self._used_at
        if is_overdue and streaming:
            self._note_full(streaming)
            self._changed_at, self._reached = now, 0
        elif self.slots is None:
            pass
        elif streaming > _DISPROVED * self._found or now - self._used_at >= _CONFIRMED_CALM_S:
            # The first token was slow for another reason, or nothing has borne the limit out.
            self.slots = None
        elif streaming > self.slots:
            self.slots = streaming
        elif is_limiting:
            # Slots that are kept for a better priority are seldom all used, so a limit that is too
            # high would go unnoticed. Only one that has been reached is raised quickly.
            is_proven = self._reached >= self.slots
            if now - self._changed_at >= (_CALM_S if is_proven else self._calm_s):
                self.slots += self._raise_by
                self._raise_by = 2 * self._raise_by if is_proven or self._calm_s == _CALM_S else 1
                self._changed_at, self._reached = now, 0
        self._is_full = is_overdue

    def _note_full(self, streaming: float) -> None:
        if self._is_full:
            self.slots = max(streaming, self.slots or 0)
        else:
            self._found_before, self.slots = self._found, streaming
        is_confirmed = abs(self.slots - self._found_before) <= 1 + 0.1 * self.slots
        if not self._is_full or self.slots != self._found:
            self._calm_s = _CONFIRMED_CALM_S if is_confirmed else _CALM_S
        self._found, self._raise_by = self.slots, 1
