"""Each seat's file of counts and readings, which can be read whatever became of its worker.

A sum is made only from files, one's own included, and a file's counts only rise. So no worker can
show a total that another would later fall short of.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import msgspec

from inferpulse.devices.monitor import SharedDevice
from inferpulse.export.device_metrics import is_about_hardware
from inferpulse.export.request_metrics import DURATION
from inferpulse.export.series import Histogram, Metric, Series
from inferpulse.runtime import Output, Runtime
from inferpulse.workers.board import Board

# Nested dictionaries and lists of numbers, where `None` is unknown.
Counts = dict[str, Any]
# Label values are printable, so this cannot be in one.
_SEPARATOR = "\n"


class Report(msgspec.Struct):
    instance: str = ""
    # Of all the seat's holders so far.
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
    """Used on one thread, but `by_seat` can be read from any. It is replaced, never changed."""

    def __init__(self, runtime: Runtime, board: Board) -> None:
        self.by_seat: dict[int, Report] = {}
        self._runtime = runtime
        self._board = board
        self._versions: dict[int, int] = {}
        self.load()
        self._carried = self.by_seat.get(board.number, Report()).counts
        runtime.metrics.inherit_labels(_points(self._carried.get("series", {}), DURATION))

    def save(self) -> None:
        """Raises `OSError`."""
        board, report = self._board, self._describe()
        if report != self.by_seat.get(board.number):
            path = board.report_of(board.number)
            staged = path.with_suffix(".new")
            staged.write_bytes(msgspec.json.encode(report))
            staged.replace(path)
            board.own.report_version += 1
            self._versions[board.number] = board.own.report_version
            self.by_seat = {**self.by_seat, board.number: report}

    def load(self) -> None:
        for number, seat in enumerate(self._board.used()):
            if (version := seat.report_version) != self._versions.get(number, 0):
                try:
                    content = self._board.report_of(number).read_bytes()
                except OSError:
                    continue  # the last one that was read stands
                self.by_seat = {**self.by_seat, number: msgspec.json.decode(content, type=Report)}
                self._versions[number] = version

    def current(self) -> list[Report]:
        """Of the workers that are alive and not hung, this one first."""
        seats = self._board.own, *self._board.others()
        by_instance = {report.instance: report for report in self.by_seat.values()}
        return [by_instance[s.instance_id] for s in seats if s.instance_id in by_instance]

    def total(self, section: str) -> Counts:
        return add_all(report.counts.get(section) for report in self.by_seat.values())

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
