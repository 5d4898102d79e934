"""Metrics as plain numbers, which can be saved and added up across workers."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

from inferpulse.export.metrics.device import is_about_hardware
from inferpulse.export.metrics.series import Exemplar, Histogram, Labels, Metric, Series

# Nested dictionaries and lists of numbers, where `None` is unknown.
Counts = dict[str, Any]
# With its metric's name and its labels.
PlacedExemplar = tuple[str, Labels, Exemplar]
# Label values are printable, so this cannot be in one.
_SEPARATOR = "\n"


def is_additive(series: Series) -> bool:
    """Whether each worker counts its own part of it."""
    return series.metric.kind in ("counter", "histogram") and not is_about_hardware(series.metric)


def add_all(parts: Iterable[Counts | None]) -> Counts:
    return functools.reduce(_add, parts, {})


def series_from(totals: Counts, like: Series, exemplars: Iterable[PlacedExemplar]) -> Series:
    """Of the exemplars for one bucket, the last is kept."""
    points: dict[tuple[str, ...], float | Histogram] = {}
    for labels, value in points_of(totals, like.metric).items():
        if isinstance(value, list):
            histogram = points[labels] = Histogram(like.metric.bounds)
            *histogram.counts, histogram.total = value
        else:
            points[labels] = value
    for name, labels, exemplar in exemplars:
        if name == like.metric.name and isinstance(point := points.get(labels), Histogram):
            point.set_exemplar(exemplar)
    return Series(like.metric, points)


def exemplars_of(series: Series) -> list[PlacedExemplar]:
    return [
        (series.metric.name, labels, exemplar)
        for labels, point in series.points.items()
        if isinstance(point, Histogram)
        for exemplar in point.exemplars.values()
    ]


def counts_of(series: Series) -> Counts:
    return {
        _SEPARATOR.join(("", *labels)): [*point.counts, point.total]
        if isinstance(point, Histogram)
        else point
        for labels, point in series.points.items()
    }


def points_of(series: Counts, metric: Metric) -> dict[tuple[str, ...], Any]:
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
