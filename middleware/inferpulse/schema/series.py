"""Metric values in a form that both Prometheus and OTLP are written from.

prometheus_client's own instruments are not used: they take a lock for each token, and under
PROMETHEUS_MULTIPROC_DIR they would be written into the wrapped app's registry as well.
"""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

Labels = tuple[str, ...]


class Exemplar(NamedTuple):
    # Unix time. It comes first, so that the newest of two is the larger.
    time: float
    value: float
    request_id: str


class Histogram:
    __slots__ = ("bounds", "counts", "exemplars", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0
        # The newest of each bucket, by its place in `counts`.
        self.exemplars: dict[int, Exemplar] = {}

    def observe(self, total: float, samples: int = 1, times: int = 1) -> None:
        """Record `samples` equal values that add up to `total`, so many `times`."""
        self.counts[bisect_left(self.bounds, total / samples)] += samples * times
        self.total += total * times

    def set_exemplar(self, exemplar: Exemplar) -> None:
        self.exemplars[bisect_left(self.bounds, exemplar.value)] = exemplar

    def copy(self) -> "Histogram":
        twin = Histogram(self.bounds)
        twin.counts, twin.total = list(self.counts), self.total
        twin.exemplars = dict(self.exemplars)
        return twin


@dataclass(frozen=True, slots=True)
class Metric:
    # OpenTelemetry's spelling. Prometheus's follows from it and the unit.
    name: str
    kind: Literal["counter", "gauge", "histogram", "updown"]
    unit: str
    help: str
    labels: Labels = ()
    bounds: tuple[float, ...] = ()
    # It tells of other callers, so a scrape needs a token for it.
    is_private: bool = False


class Series(NamedTuple):
    metric: Metric
    # An empty label value means that the label is absent.
    points: Mapping[Labels, float | Histogram]


def known(metric: Metric, points: Mapping[Labels, float | None]) -> Series:
    """An unknown value has no sample at all; it is never written as zero."""
    return Series(metric, {labels: value for labels, value in points.items() if value is not None})
