"""Our series as OTLP metrics. They come from the same values as `/metrics`, so the two agree."""

import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.metrics import export as data
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from inferpulse.export.metrics.request import RequestMetrics
from inferpulse.export.metrics.series import Histogram, Labels, Metric, Series
from inferpulse.export.otlp.attributes import SCOPE, nanoseconds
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
        attributes = _attributes(metric, labels)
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


def _attributes(metric: Metric, labels: Labels) -> dict[str, str]:
    return {name: value for name, value in zip(metric.labels, labels, strict=True) if value}


class AppMeter:
    """Feeds the app's own meter provider, at each flush. It can take a histogram only sample by
    sample, which rules out the one with a sample for each token."""

    def __init__(
        self, provider: Any, request_metrics: RequestMetrics, on_loss: Callable[[str, int], None]
    ) -> None:
        self._meter = provider.get_meter(SCOPE, __version__)
        self._on_loss = on_loss
        self._instruments: dict[str, Any] = {}
        self._latest: dict[str, Series] = {}
        self._samples: deque[tuple[Metric, Labels, float]] = deque()
        request_metrics.on_sample(self._keep_sample)

    def record(self, series: list[Series]) -> None:
        self._latest = {one.metric.name: one for one in series}
        for one in series:
            if one.points and one.metric.name not in self._instruments:
                self._instruments[one.metric.name] = self._create(one.metric)
        for _ in range(len(self._samples)):
            metric, labels, value = self._samples.popleft()
            if metric.name not in self._instruments:
                self._instruments[metric.name] = self._create(metric)
            self._instruments[metric.name].record(value, _attributes(metric, labels))

    def _keep_sample(self, metric: Metric, labels: Labels, value: float) -> None:
        if len(self._samples) < MAX_WAITING_SAMPLES:
            self._samples.append((metric, labels, value))
        else:
            self._on_loss("otlp_metrics", 1)

    def _create(self, metric: Metric) -> Any:
        meter, about = self._meter, {"unit": metric.unit, "description": metric.help}
        if metric.kind == "histogram":
            bounds = metric.bounds
            return meter.create_histogram(
                metric.name, explicit_bucket_boundaries_advisory=bounds, **about
            )
        create = {
            "counter": meter.create_observable_counter,
            "updown": meter.create_observable_up_down_counter,
            "gauge": meter.create_observable_gauge,
        }[metric.kind]
        return create(metric.name, [partial(self._observe, metric)], **about)

    def _observe(self, metric: Metric, options: CallbackOptions) -> list[Observation]:
        points = self._latest[metric.name].points if metric.name in self._latest else {}
        return [
            Observation(value, _attributes(metric, labels))
            for labels, value in points.items()
            if not isinstance(value, Histogram)
        ]
