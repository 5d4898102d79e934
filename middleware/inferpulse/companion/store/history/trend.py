"""Requests, outcomes and percentiles for each interval of a range of time."""

import math
from collections import Counter, defaultdict
from typing import Any

from inferpulse.companion.analysis.requests.search import Selection
from inferpulse.companion.store.history.database import ints, select, strings, text_of
from inferpulse.companion.store.history.reader import Reader
from inferpulse.companion.store.history.sampling import Sample

MAX_POINTS = 120
_INTERVALS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200)
_DAY_S = 86400
_MEASURES = {"ttft_s": "ttft", "time_per_output_token_s": "token_time", "duration_s": "duration"}


def read_trend(reader: Reader, selection: Selection) -> dict[str, Any]:
    """What `/pulse/trend` serves. The selection has both ends of its range."""
    since, until = selection.since or 0.0, selection.until or 0.0
    least = (until - since) / (MAX_POINTS - 1)
    interval = next((s for s in _INTERVALS_S if s >= least), math.ceil(least / _DAY_S) * _DAY_S)
    point = f"received_at / {interval * 1_000_000}"
    tables = [(t, reader.rows(selection, t)) for t in reader.tables(selection.microseconds)]
    counts: defaultdict[int, Counter[str]] = defaultdict(Counter)
    columns = [*ints(point), *strings(text_of("outcome")), *ints("count(*)", "count(met_targets)")]
    columns += ints("sum(met_targets)", optional=True)
    for table, rows in tables:
        rest = f"FROM {table.name} WHERE {rows.sql} GROUP BY 1, outcome"
        found = reader.read(table.path, select, columns, rest, rows.parameters)
        for number, outcome, requests, judged, met in found or ():
            counts[number].update(requests=requests, met=met or 0, missed=judged - (met or 0))
            counts[number]["completed" if outcome == "completed" else "unsuccessful"] += requests
    sample = Sample(sum(one["completed"] for one in counts.values()))
    values: defaultdict[tuple[int, str], list[int]] = defaultdict(list)

    def add(number: int, *measured: int | None) -> None:
        for name, value in zip(_MEASURES, measured, strict=True):
            if value is not None:
                values[number, name].append(value)

    completed = [(table, rows.with_text("outcome", "completed")) for table, rows in tables]
    sample.read(reader, completed, [*ints(point), *ints(*_MEASURES.values(), optional=True)], add)
    numbers = range(math.floor(since / interval), math.ceil(until / interval))
    points = [
        {
            "time": n * interval,
            **{name: counts[n][name] for name in ("requests", "unsuccessful", "met", "missed")},
            **{name: _percentiles(values[n, name]) for name in _MEASURES},
        }
        for n in numbers
    ]
    return {
        "since": since,
        "until": until,
        "interval_s": interval,
        "sampled": sample.is_partial,
        "oldest_at": reader.oldest_at(),
        "points": points,
        **({"problems": reader.problems} if reader.problems else {}),
    }


def _percentiles(microseconds: list[int]) -> dict[str, float] | None:
    if not (count := len(microseconds)):
        return None
    microseconds.sort()
    return {f"p{p}": microseconds[math.ceil(count * p / 100) - 1] / 1e6 for p in (50, 90, 99)}
