"""Shares the cards' measured energy among requests, as their GPU time is shared."""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from inferpulse.companion.analysis.steps.account import Account

# GPU time that the counter has not been read for by then gets no energy.
LONGEST_WAIT_S = 60.0
_IDLE_READINGS = 6


class _Reading(NamedTuple):
    at: float
    joules: float


@dataclass(slots=True)
class _Charge:
    """GPU time, taken to be spread evenly from `start` to `end`."""

    account: Account
    start: float
    end: float
    seconds: float


class EnergyShares:
    """Pure. The shares and `idle_joules` add up to the counter's rise."""

    def __init__(self) -> None:
        self.idle_joules: float | None = None
        self._readings: deque[_Reading] = deque()
        self._cards: tuple[float, ...] | None = None
        self._known_from = math.inf
        self._charges: list[_Charge] = []
        self._idle_watts: deque[float] = deque(maxlen=_IDLE_READINGS)
        self._busy_watts: float | None = None
        self._drawn_watts: float | None = None

    def note_reading(
        self, now: float, cards: tuple[float, ...] | None, watts: float | None
    ) -> None:
        """`cards` has each one's counter, and is `None` unless all are known."""
        self._drawn_watts = watts
        if cards is None:
            return  # a counter keeps running, so the next reading still covers this time
        before = self._cards
        rises = (
            [] if before is None else [new - old for new, old in zip(cards, before, strict=False)]
        )
        if len(rises) != len(cards) or min(rises) < 0:
            self._readings.clear()
            self._known_from = now
        elif min(rises) == 0:
            return  # the cards are read one after the other, and seldom
        self._cards = cards
        self._readings.append(_Reading(now, sum(cards)))

    def charge(self, account: Account, start: float, end: float, seconds: float) -> None:
        if start < self._known_from:
            account.misses_energy = True
        if self._readings:
            account.unmetered_s += seconds
            self._charges.append(_Charge(account, start, end, seconds))

    def energy_of(self, account: Account, engines: int) -> float | None:
        """GPU time that the counter has not been read for is estimated from the latest power."""
        if account.misses_energy or not self._readings:
            return None
        if account.unmetered_s < 1e-9:
            return account.energy_joules
        watts = self._busy_watts or (self._drawn_watts and self._drawn_watts / engines)
        return None if watts is None else account.energy_joules + account.unmetered_s * watts

    def is_due(self, until: float) -> bool:
        return len(self._readings) > 1 and self._readings[1].at <= until

    def share_out(self, until: float, engines: int) -> None:
        """Every step before `until` has been charged."""
        while self.is_due(until):
            self._share_interval(self._readings.popleft(), self._readings[0], engines)
        if self._charges and self._charges[0].end < until - LONGEST_WAIT_S:
            self.forget()

    def forget(self) -> None:
        """The energy of what has not been shared out is unknown, until the next reading."""
        for charge in self._charges:
            charge.account.misses_energy = True
        self._charges, self._cards, self._known_from = [], None, math.inf
        self._readings.clear()

    def _share_interval(self, first: _Reading, last: _Reading, engines: int) -> None:
        used = [(c.account, _take_until(c, last.at)) for c in self._charges if c.start < last.at]
        self._charges = [charge for charge in self._charges if charge.seconds > 0]
        busy_s, length = sum(seconds for _, seconds in used), max(last.at - first.at, 1e-9)
        joules = last.joules - first.joules
        if not busy_s:
            self._idle_watts.append(joules / length)
        # Until the engine has been seen idle, its idle power is taken to be the mean.
        idle_watts = min(joules / length, *self._idle_watts, math.inf)
        idle = idle_watts * max(length - busy_s / engines, 0) if busy_s else joules
        self.idle_joules = (self.idle_joules or 0) + idle
        if not busy_s:
            return
        self._busy_watts = watts = (joules - idle) / busy_s
        for account, seconds in used:
            account.unmetered_s -= seconds
            account.energy_joules += watts * seconds
            account.usage.energy_joules = (account.usage.energy_joules or 0) + watts * seconds


def _take_until(charge: _Charge, until: float) -> float:
    seconds = charge.seconds
    if charge.end > until:
        seconds *= (until - charge.start) / (charge.end - charge.start)
    charge.start, charge.seconds = until, charge.seconds - seconds
    return seconds
