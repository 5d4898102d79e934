"""Requests and errors a second, smoothed, for load balancers."""

import math

WINDOW_S = 10.0


class RequestRates:
    def __init__(self, totals: dict[str, int]) -> None:
        """`totals` are by outcome. They are the baseline, and add nothing to the rates."""
        self.requests_per_s = self.errors_per_s = 0.0
        self._totals = totals

    def update(self, totals: dict[str, int], elapsed: float) -> None:
        before, self._totals = self._totals, totals
        if elapsed <= 0:
            return
        errors = sum(totals[name] - before[name] for name in ("failed", "timed_out"))
        ended = errors + sum(totals[name] - before[name] for name in ("completed", "cancelled"))
        weight = 1 - math.exp(-elapsed / WINDOW_S)
        self.requests_per_s += weight * (ended / elapsed - self.requests_per_s)
        self.errors_per_s += weight * (errors / elapsed - self.errors_per_s)
