"""Each row's file of counts and readings, which can be read whatever became of its worker.

A sum is made only from files, one's own included, and a file's counts only rise. So no worker can
show a total that another would later fall short of.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import msgspec

from inferpulse.devices.monitor import SharedDevice
from inferpulse.export.metrics.device import is_about_hardware
from inferpulse.export.metrics.request import DURATION
from inferpulse.export.metrics.series import Histogram, Metric, Series
from inferpulse.runtime import Runtime
from inferpulse.runtime.process import Output
from inferpulse.workers.table import WorkerTable

# Nested dictionaries and lists of numbers, where `None` is unknown.
Counts = dict[str, Any]
# Label values are printable, so this cannot be in one.
_SEPARATOR = "\n"


class Report(msgspec.Struct):
    instance: str = ""
    # Of all the row's holders so far.
    counts: Counts = {}
    # The rest holds only while that instance lives.
    warnings: dict[str, str | None] = {}
    fallbacks: dict[str, str | None] = {}
    failed_checks: list[str] = []
    exporters: dict[str, bool] = {}
    subscribers: int = 0
    devices: list[SharedDevice] = []
    energy_per_token: float | None = None
    incidents: list[dict[str, Any]] = []


class Reports:
    """Used on one thread, but `by_row` can be read from any. It is replaced, never changed."""

    def __init__(self, runtime: Runtime, table: WorkerTable) -> None:
        self.by_row: dict[int, Report] = {}
        self._runtime = runtime
        self._table = table
        self._versions: dict[int, int] = {}
        self.load()
        self._carried = self.by_row.get(table.number, Report()).counts
        runtime.metrics.inherit_labels(_points(self._carried.get("series", {}), DURATION))

    def save(self) -> None:
        """Raises `OSError`."""
        table, report = self._table, self._describe()
        if report != self.by_row.get(table.number):
            path = table.report_of(table.number)
            staged = path.with_suffix(".new")
            staged.write_bytes(msgspec.json.encode(report))
            staged.replace(path)
            table.own.report_version += 1
            self._versions[table.number] = table.own.report_version
            self.by_row = {**self.by_row, table.number: report}

    def load(self) -> None:
        for number, row in enumerate(self._table.used()):
            if (version := row.report_version) != self._versions.get(number, 0):
                try:
                    content = self._table.report_of(number).read_bytes()
                except OSError:
                    continue  # the last one that was read stands
                self.by_row = {**self.by_row, number: msgspec.json.decode(content, type=Report)}
                self._versions[number] = version

    def current(self) -> list[Report]:
        """Of the workers that are alive and not hung, this one first."""
        rows = self._table.own, *self._table.others()
        by_instance = {report.instance: report for report in self.by_row.values()}
        return [by_instance[s.instance_id] for s in rows if s.instance_id in by_instance]

    def total(self, section: str) -> Counts:
        return add_all(report.counts.get(section) for report in self.by_row.values())

    def output(self) -> Output:
        return Output(**self.total("output"))

    def _describe(self) -> Report:
        runtime = self._runtime
        with runtime.bus.lock:
            instance, state, hardware = runtime.bus.instance, runtime.state, runtime.hardware
            events = runtime.pipeline.snapshot()
            subscribers = events.pop("subscribers")
            counts = {
                "series": {s.metric.name: _numbers(s) for s in runtime.collect() if adds_up(s)},
                "cache": runtime.cache_counts(),
                "events": events,
                "output": runtime.own_output()._asdict(),
            }
            return Report(
                instance,
                add_all([self._carried, counts]),
                dict(state.warnings),
                dict(state.fallbacks),
                runtime.node.availability.subjects("check_failed"),
                dict(runtime.exports.health.working),
                subscribers,
                hardware.gpus.share() if hardware.reporting else [],
                hardware.energy_per_token if hardware.reporting else None,
                [e for key, e in runtime.incidents.listed.items() if key.endswith(instance)],
            )


def adds_up(series: Series) -> bool:
    """Whether each worker counts its own part of it."""
    return series.metric.kind in ("counter", "histogram") and not is_about_hardware(series.metric)


def add_all(parts: Iterable[Counts | None]) -> Counts:
    return functools.reduce(_add, parts, {})


def series_from(totals: Counts, like: Series) -> Series:
    points: dict[tuple[str, ...], float | Histogram] = {}
    for labels, value in _points(totals, like.metric).items():
        if isinstance(value, list):
            histogram = points[labels] = Histogram(like.metric.bounds)
            *histogram.counts, histogram.total = value
        else:
            points[labels] = value
    return Series(like.metric, points)


def _numbers(series: Series) -> Counts:
    return {
        _SEPARATOR.join(("", *labels)): [*point.counts, point.total]
        if isinstance(point, Histogram)
        else point
        for labels, point in series.points.items()
    }


def _points(series: Counts, metric: Metric) -> dict[tuple[str, ...], Any]:
    saved = series.get(metric.name, {})
    return {tuple(key.split(_SEPARATOR)[1:]): value for key, value in saved.items()}


def _add(one: Any, other: Any) -> Any:
    if one is None or other is None:
        return other if one is None else one
    if isinstance(one, dict):
        return {key: _add(one.get(key), other.get(key)) for key in one | other}
    if isinstance(one, list):
        return list(itertools.starmap(_add, itertools.zip_longest(one, other)))
    return one + other
