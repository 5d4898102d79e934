"""Finds the speed at which some traffic stops being on target, in few replays."""

import math
from collections.abc import Callable

from inferpulse_app.planning.replay import Replay, quantile

LOWEST_SCALE, HIGHEST_SCALE = 1 / 64, 1024.0
# A strain counts as no further from 1 than this, since an infinite one has no slope.
_STRAIN_RANGE = 4.0
_FIRST_STEP = 1.12


class Limit:
    def __init__(self, replay_at: Callable[[float], Replay], guess: float = 1.0) -> None:
        """`guess` is where the search begins. With one, it takes small steps at first."""
        self.replays: dict[float, Replay] = {}
        self._replay_at, self._guess = replay_at, guess

    def at(self, scale: float) -> Replay:
        if scale not in self.replays:
            self.replays[scale] = self._replay_at(scale)
        return self.replays[scale]

    def nearest(self, scale: float) -> Replay:
        return self.replays[min(self.replays, key=lambda known: abs(math.log(known / scale)))]

    def find(self, attainment: float, within: float = 1.05, strain: float = 1.0) -> float:
        """The scale up to which that share of requests has no more than that strain. The replays
        on either side of it differ by no more than `within`."""

        def excess(scale: float) -> float:
            strains = self.at(scale).strains
            ratio = quantile(strains, attainment) / strain if strains else 0
            return math.log(min(max(ratio, 1 / _STRAIN_RANGE), _STRAIN_RANGE))

        self.at(self._guess)
        step = 2.0 if self._guess == 1 else _FIRST_STEP
        while True:
            above = min((s for s in self.replays if excess(s) > 0), default=math.inf)
            below = max((s for s in self.replays if s < above), default=0.0)
            if below >= HIGHEST_SCALE or above <= LOWEST_SCALE:
                return min(below, HIGHEST_SCALE)
            if not below or above > below * step**2:
                # From the side that the guess is on, in steps that grow.
                self.at(below * step if below >= self._guess else above / step)
                step = min(step**2, 2.0)
                continue
            share = excess(below) / (excess(below) - excess(above))
            if above <= below * within:
                return float(below * (above / below) ** share)
            self.at(below * (above / below) ** min(max(share, 0.35), 0.65))
