"""Iterations and the user's own values, added up until they are reported."""

import math
from typing import Any


class Window:
    def __init__(self) -> None:
        self.count = 0
        self.total_s = 0.0
        self.samples: int | None = 0
        self._shortest, self._longest = math.inf, 0.0
        self._values: dict[str, tuple[float, int]] = {}

    @property
    def empty(self) -> bool:
        return not self.count and not self._values

    def add_iteration(self, seconds: float, samples: int | None = None) -> None:
        self.count += 1
        self.samples = None if samples is None or self.samples is None else self.samples + samples
        self.total_s += seconds
        self._shortest, self._longest = min(self._shortest, seconds), max(self._longest, seconds)

    def add_value(self, name: str, value: float) -> None:
        total, count = self._values.get(name, (0.0, 0))
        self._values[name] = total + value, count + 1

    def summary(self) -> dict[str, Any]:
        """The fields that the three metrics events share."""
        averages = {name: total / count for name, (total, count) in self._values.items()}
        timed = self.count > 0
        return {
            "num_iterations": self.count,
            "avg_iteration_time_sec": self.total_s / self.count if timed else None,
            "min_iteration_time_sec": self._shortest if timed else None,
            "max_iteration_time_sec": self._longest if timed else None,
            "total_iteration_time_sec": self.total_s if timed else None,
            # JSON has no NaN, so a loss that diverged shows as null.
            "values": {name: v if math.isfinite(v) else None for name, v in averages.items()},
        }
