"""A card's energy counter, which costs far more to read than all else together."""

import time
from typing import Any, NamedTuple

from inferpulse.companion.devices.nvidia.calls import Calls

# It is read at every tenth reading, or after this long if that comes first.
EVERY_READINGS = 10
EVERY_S = 10.0
MAX_WATTS = 10_000
_MAX_MILLIJOULES = 2**53


class _Count(NamedTuple):
    at: float
    joules: float

    def can_follow(self, earlier: "_Count") -> bool:
        return 0 <= self.joules - earlier.joules <= MAX_WATTS * max(self.at - earlier.at, EVERY_S)


class EnergyCounter:
    """The driver keeps the running total, so reading it seldom loses nothing."""

    def __init__(self, calls: Calls, card: Any) -> None:
        self._calls = calls
        self._card = card
        self._believed: _Count | None = None
        self._doubted: _Count | None = None
        self._reuses_left = 0

    def read(self) -> float | None:
        now, believed = time.monotonic(), self._believed
        if self._reuses_left and believed and now - believed.at < EVERY_S:
            self._reuses_left -= 1
            return believed.joules
        self.forget()
        answer: int | None = self._calls.get("nvmlDeviceGetTotalEnergyConsumption", self._card)
        if (answer := self._calls.within("energy_joules", answer, 0, _MAX_MILLIJOULES)) is None:
            return None
        count, doubted, self._doubted = _Count(now, answer / 1000), self._doubted, None
        # One stray value would pass for a reset and a huge rise. A real reset is read twice.
        if believed and not (count.can_follow(believed) or (doubted and count.can_follow(doubted))):
            self._doubted = count
            self._calls.invalid.append("energy_joules")
            return None
        self._believed, self._reuses_left = count, EVERY_READINGS - 1
        return count.joules

    def forget(self) -> None:
        """The next reading asks the driver."""
        self._reuses_left = 0
