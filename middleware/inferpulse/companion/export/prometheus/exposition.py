"""Writes our series in Prometheus's formats, after whatever the wrapped app serves.

prometheus_client is imported on the first scrape. It chooses its mode for the whole process on
import, and SGLang asks for the multiprocess mode only after it has loaded us.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from inferpulse.schema.series import Histogram, Metric, Series

if TYPE_CHECKING:
    from prometheus_client.metrics_core import Metric as Family


_UNIT_SUFFIXES = {
    "s": "_seconds",
    "By": "_bytes",
    "1": "_ratio",
    "W": "_watts",
    "J": "_joules",
    "Cel": "_celsius",
}
_DECLARED = re.compile(rb"^# TYPE (\S+?)(?:_total)? ", re.MULTILINE)
_IS_INFERPULSE = b"# TYPE inferpulse_node_status "
_FAMILY_OF_LINE = re.compile(rb"(?:# [A-Z]+ )?(\w+?)(?:_total|_bucket|_count|_sum|_created)?[ {]")


def family_name(metric: Metric) -> str:
    """By OpenTelemetry's rules for Prometheus, which give `_ratio` to gauges only."""
    plain = metric.unit == "1" and metric.kind != "gauge"
    return metric.name.replace(".", "_") + ("" if plain else _UNIT_SUFFIXES.get(metric.unit, ""))


def render(
    series: Iterable[Series],
    *,
    as_openmetrics: bool,
    app_metrics: bytes = b"",
    private: bool = False,
) -> bytes:
    """A repeated family would fail the scrape. One that the app declares stays the app's, unless
    it comes from another inferpulse behind our proxy, whose counts are not this node's.
    `private` adds what tells of callers: the series by tenant, and exemplars."""
    from prometheus_client import CollectorRegistry, exposition
    from prometheus_client.openmetrics import exposition as openmetrics

    series = list(series)
    if _IS_INFERPULSE in app_metrics:
        counted = (one for one in series if one.points or one.metric.kind != "gauge")
        app_metrics = _without(app_metrics, {family_name(one.metric).encode() for one in counted})
    taken = {name.decode(errors="replace") for name in _DECLARED.findall(app_metrics)}
    shown = (one for one in series if private or not one.metric.is_private)
    ours = [_family(one, private) for one in shown if family_name(one.metric) not in taken]
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_StaticCollector(ours))
    app_metrics = app_metrics.rstrip().removesuffix(b"# EOF").rstrip()
    encode = openmetrics.generate_latest if as_openmetrics else exposition.generate_latest
    return (app_metrics + b"\n" if app_metrics else b"") + bytes(encode(registry))


def _without(text: bytes, families: set[bytes]) -> bytes:
    lines = ((line, _FAMILY_OF_LINE.match(line)) for line in text.splitlines(keepends=True))
    return b"".join(line for line, family in lines if family is None or family[1] not in families)


class _StaticCollector:
    def __init__(self, families: list[Family]) -> None:
        self._families = families

    def collect(self) -> Iterator[Family]:
        return iter(self._families)


def _family(series: Series, with_exemplars: bool) -> Family:
    from prometheus_client.metrics_core import Metric as Family
    from prometheus_client.samples import Exemplar
    from prometheus_client.utils import floatToGoString

    metric, name = series.metric, family_name(series.metric)
    family = Family(name, metric.help, "gauge" if metric.kind == "updown" else metric.kind)
    for values, point in series.points.items():
        pairs = zip(metric.labels, values, strict=True)
        labels = {label.replace(".", "_"): value for label, value in pairs if value}
        if isinstance(point, Histogram):
            bounds = [*map(floatToGoString, point.bounds), "+Inf"]
            for place, count in enumerate(itertools.accumulate(point.counts)):
                one = point.exemplars.get(place) if with_exemplars else None
                exemplar = one and Exemplar({"request_id": one.request_id}, one.value, one.time)
                bucket = {**labels, "le": bounds[place]}
                family.add_sample(f"{name}_bucket", bucket, count, exemplar=exemplar)
            family.add_sample(f"{name}_count", labels, sum(point.counts))
            family.add_sample(f"{name}_sum", labels, point.total)
        else:
            family.add_sample(f"{name}_total" if metric.kind == "counter" else name, labels, point)
    return family
