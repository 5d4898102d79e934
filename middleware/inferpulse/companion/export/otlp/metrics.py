"""Our series as OTLP metrics. They come from the same values as `/metrics`, so the two agree."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.metrics import export as data
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from inferpulse.common.otel.attributes import SCOPE, nanoseconds
from inferpulse.common.otel.recording import label_attributes
from inferpulse.companion.export.metrics.request import RequestMetrics
from inferpulse.schema.series import Histogram, Labels, Metric, Series
from inferpulse.schema.telemetry import Readings
from inferpulse.version import __version__

MAX_WAITING_SAMPLES = 65536
_CUMULATIVE = data.AggregationTemporality.CUMULATIVE


def to_otlp(series: list[Series], resource: Resource, started_ns: int) -> data.MetricsData:
    times = started_ns, time.time_ns()
    metrics = [
        data.Metric(one.metric.name, one.metric.help, one.metric.unit, _points(one, times))
        for one in series
        if one.points
    ]
    scope = data.ScopeMetrics(InstrumentationScope(SCOPE, __version__), metrics, "")
    return data.MetricsData([data.ResourceMetrics(resource, [scope], "")])


def _points(series: Series, times: tuple[int, int]) -> data.Sum | data.Gauge | data.Histogram:
    metric, numbers, histograms = series.metric, [], []
    for labels, point in series.points.items():
        attributes = label_attributes(metric, labels)
        if isinstance(point, Histogram):
            shape: Any = sum(point.counts), point.total, point.counts, point.bounds
            extremes: Any = None, None  # not kept, and optional in OTLP
            exemplars = [
                Exemplar(
                    {"inferpulse.request.id": one.request_id}, one.value, nanoseconds(one.time)
                )
                for one in point.exemplars.values()
            ]
            fields: Any = *times, *shape, *extremes, exemplars
            histograms.append(data.HistogramDataPoint(attributes, *fields))
        elif math.isfinite(point):
            numbers.append(data.NumberDataPoint(attributes, *times, point))
    if metric.kind == "histogram":
        return data.Histogram(histograms, _CUMULATIVE)
    if metric.kind == "gauge":
        return data.Gauge(numbers)
    return data.Sum(numbers, _CUMULATIVE, is_monotonic=metric.kind == "counter")


class AppReadings:
    """For the app's own meter provider. That takes a histogram only sample by sample, which rules
    out the one with a sample for each token."""

    def __init__(
        self, request_metrics: RequestMetrics, on_loss: Callable[[str, int], None]
    ) -> None:
        self._on_loss = on_loss
        self._samples: deque[tuple[Metric, Labels, float]] = deque()
        request_metrics.on_sample(self._keep_sample)

    def take(self, series: list[Series]) -> Readings:
        readings: dict[Metric, list[tuple[Labels, float]]] = {
            one.metric: [(k, v) for k, v in one.points.items() if not isinstance(v, Histogram)]
            for one in series
        }
        for _ in range(len(self._samples)):
            metric, labels, value = self._samples.popleft()
            readings.setdefault(metric, []).append((labels, value))
        return list(readings.items())

    def _keep_sample(self, metric: Metric, labels: Labels, value: float) -> None:
        if len(self._samples) < MAX_WAITING_SAMPLES:
            self._samples.append((metric, labels, value))
        else:
            self._on_loss("otlp_metrics", 1)
