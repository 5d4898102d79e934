"""Writes our series in Prometheus's formats, after whatever the wrapped app serves."""

import itertools
import re
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, exposition
from prometheus_client.metrics_core import Metric as Family
from prometheus_client.openmetrics import exposition as openmetrics
from prometheus_client.utils import floatToGoString

from inferpulse.export.metrics.series import Histogram, Metric, Series

TEXT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS_TYPE = "application/openmetrics-text; version=1.0.0; charset=utf-8"

_UNIT_SUFFIXES = {
    "s": "_seconds",
    "By": "_bytes",
    "1": "_ratio",
    "W": "_watts",
    "J": "_joules",
    "Cel": "_celsius",
}
_DECLARED = re.compile(rb"^# TYPE (\S+?)(?:_total)? ", re.MULTILINE)
_FIRST_LINE = re.compile(rb'\s*(#|\Z|[a-zA-Z_:{][\w:]*(\{.*\}|".*\})? +[-+\dNI])')


def family_name(metric: Metric) -> str:
    """By OpenTelemetry's rules for Prometheus, which give `_ratio` to gauges only."""
    plain = metric.unit == "1" and metric.kind != "gauge"
    return metric.name.replace(".", "_") + ("" if plain else _UNIT_SUFFIXES.get(metric.unit, ""))


def is_exposition(body: bytes) -> bool:
    return _FIRST_LINE.match(body) is not None


def render(series: Iterable[Series], *, as_openmetrics: bool, app_metrics: bytes = b"") -> bytes:
    """A family that the app already declares stays the app's: a repeat would fail the scrape."""
    taken = {name.decode(errors="replace") for name in _DECLARED.findall(app_metrics)}
    ours = [_family(one) for one in series if family_name(one.metric) not in taken]
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_StaticCollector(ours))
    app_metrics = app_metrics.rstrip().removesuffix(b"# EOF").rstrip()
    encode = openmetrics.generate_latest if as_openmetrics else exposition.generate_latest
    return (app_metrics + b"\n" if app_metrics else b"") + bytes(encode(registry))


class _StaticCollector:
    def __init__(self, families: list[Family]) -> None:
        self._families = families

    def collect(self) -> Iterator[Family]:
        return iter(self._families)


def _family(series: Series) -> Family:
    metric, name = series.metric, family_name(series.metric)
    family = Family(name, metric.help, "gauge" if metric.kind == "updown" else metric.kind)
    for values, point in series.points.items():
        pairs = zip(metric.labels, values, strict=True)
        labels = {label.replace(".", "_"): value for label, value in pairs if value}
        if isinstance(point, Histogram):
            bounds = [*map(floatToGoString, point.bounds), "+Inf"]
            for bound, count in zip(bounds, itertools.accumulate(point.counts), strict=True):
                family.add_sample(f"{name}_bucket", {**labels, "le": bound}, count)
            family.add_sample(f"{name}_count", labels, sum(point.counts))
            family.add_sample(f"{name}_sum", labels, point.total)
        else:
            family.add_sample(f"{name}_total" if metric.kind == "counter" else name, labels, point)
    return family
