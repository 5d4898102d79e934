"""Usage in a range of time: from rows and their sums while those are kept, and then from totals."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from inferpulse.companion.store.database import BadValue, from_micro, number, select
from inferpulse.companion.store.query.reader import Filter, Reader
from inferpulse.companion.store.query.selection import NO_LIMIT, Selection
from inferpulse.companion.store.rows import (
    AMOUNTS,
    IDLE,
    LOST_FACTS,
    QUARTER_HOUR,
    SUMS_OF_REQUESTS,
    SUMS_OF_USAGE,
)
from inferpulse.schema.usage import Calendar, UsageBuilder, UsageByRun

_YEAR_9000 = 221_845_392_000 * 10**6


class Grouping(NamedTuple):
    by: Sequence[str] = ("tenant",)
    calendar: Calendar = Calendar()


class _Sum(NamedTuple):
    date: str | None
    node: str | None
    node_id: str | None
    outcome: str | None
    tenant: str | None
    model: str | None
    # Some of it is from after the end of its period.
    is_cut: int
    requests: int
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    gpu_time: int | None
    energy: int | None
    uncounted: int | None


class _Found(NamedTuple):
    sums: list[_Sum]
    # A total began before the range and ended in it.
    is_cut: bool
    # The files whose usage it has taken over.
    files: list[str]


def read_usage(reader: Reader, selection: Selection, grouping: Grouping) -> UsageByRun:
    question = reader.labels(selection, "usage_tenant"), selection.microseconds, grouping
    by_file = {one: reader.read(one, _of_file, *question) for one in reader.tables}
    # Last, since by then they have any file that went before we reached it.
    totals = [found for one in reader.totals if (found := reader.read(one, _of_file, *question))]
    taken_over = {name for found in totals for name in found.files}
    files = [f for one, f in by_file.items() if f and one.path.name not in taken_over]
    reader.note_set_aside(
        path for path in reader.set_aside if path.name.partition(".damaged")[0] not in taken_over
    )
    by_run: defaultdict[tuple[str | None, str | None], UsageBuilder] = defaultdict(
        lambda: UsageBuilder(grouping.by)
    )
    rounded = any(found.is_cut for found in (*files, *totals))
    for one in (*(one for found in files for one in found.sums), *_without_copies(totals)):
        if one.outcome == LOST_FACTS:
            reader.note(lost_facts_problem(one.node))
        elif one.outcome != "rejected":
            rounded |= bool(one.is_cut and one.requests)
            _add(by_run[one.node, one.node_id], one)
    nodes = [builder.build(node=run[0], node_id=run[1]) for run, builder in by_run.items()]
    return UsageByRun(nodes, rounded, reader.problems)


def lost_facts_problem(node: str | None) -> str:
    return f"facts were lost while the companion of {node} was away, so some requests are missing"


def count_without_rows(reader: Reader, selection: Selection) -> int:
    """The requests of which only the usage is kept."""
    chosen = reader.labels(selection, "usage_tenant").also(f"outcome IS NOT '{LOST_FACTS}'")
    chosen = chosen.on_requests().within(selection.microseconds, "period")
    sql = f"SELECT sum(requests) FROM totals WHERE {chosen.sql}"
    everywhere = (*reader.tables, *reader.totals)
    return sum(reader.read(tables, number, sql, chosen.parameters) or 0 for tables in everywhere)


def _add(builder: UsageBuilder, one: _Sum) -> None:
    seconds, joules = from_micro(one.gpu_time), from_micro(one.energy)
    names = {"tenant": one.tenant, "model": one.model, "outcome": one.outcome, "node": one.node}
    names["day"], names["month"] = one.date, one.date and one.date[:7]
    if one.outcome == IDLE:
        builder.add_idle(tuple([names[name] for name in builder.idle_by]), seconds, joules)
    else:
        tokens = one.input_tokens, one.output_tokens, one.cached_tokens
        amounts = one.requests, *tokens, seconds, joules, one.uncounted
        builder.add_used(tuple([names[name] for name in builder.by]), amounts)


def _without_copies(totals: list[_Found]) -> Iterator[_Sum]:
    """Two folders may be copies of one. Each run is taken from the one that has most of it."""
    fullest: dict[object, list[_Sum]] = {}
    for found in totals:
        by_run = defaultdict(list)
        for one in found.sums:
            by_run[one.node_id].append(one)
        for run, sums in by_run.items():
            key = run or tuple(sums)  # merged totals of format 1 have no run
            fullest[key] = max(
                fullest.get(key, sums), sums, key=lambda s: sum(x.requests for x in s)
            )
    return (one for sums in fullest.values() for one in sums)


def _of_file(db: sqlite3.Connection, labels: Filter, times: range, grouping: Grouping) -> _Found:
    # For each label, SQLite seeks its periods and adds them up with no sorting.
    chosen = f"label IN (SELECT label FROM labels JOIN runs USING (run) WHERE {labels.sql})"
    sums = []
    for date, period in _periods(db, Filter(chosen, labels.parameters), times, grouping):
        first = min(-(-period.start // QUARTER_HOUR) * QUARTER_HOUR, period.stop)
        end = max(period.stop // QUARTER_HOUR * QUARTER_HOUR, first)
        parts = [
            (f"0, {SUMS_OF_USAGE} FROM usage", "period", range(first, end)),
            (f"0, {SUMS_OF_REQUESTS} FROM requests", "received_at", range(period.start, first)),
            (f"0, {SUMS_OF_REQUESTS} FROM requests", "received_at", range(end, period.stop)),
            (f"max(last_at) >= {period.stop}, {SUMS_OF_USAGE} FROM totals", "period", period),
        ]
        each = " UNION ALL ".join(
            f"""SELECT label, {what} WHERE {chosen}
            AND {column} >= {span.start} AND {column} < {span.stop} GROUP BY label"""
            for what, column, span in parts
            if span.start < span.stop
        )
        sql = f"""WITH parts (label, is_cut, {", ".join(AMOUNTS)}) AS ({each})
            SELECT :date, node, node_id, outcome, usage_tenant, usage_model, is_cut,
                {", ".join(AMOUNTS)}
            FROM parts CROSS JOIN labels USING (label) CROSS JOIN runs USING (run)"""
        sums += select(db, _Sum, sql, labels.parameters | {"date": date})
    sql = f"""SELECT 1 FROM totals JOIN labels USING (label) JOIN runs USING (run)
        WHERE {labels.sql} AND period < :since AND last_at >= :since
        AND requests > 0 AND outcome IS NOT 'rejected'"""
    is_cut = bool(number(db, sql, labels.parameters | {"since": times.start}))
    files = select(db, tuple[str], "SELECT file FROM totals_from")
    return _Found(sums, is_cut, [name for (name,) in files])


def _periods(
    db: sqlite3.Connection, chosen: Filter, times: range, grouping: Grouping
) -> Iterator[tuple[str | None, range]]:
    """The days or months that the file has usage in, as far as they are in the range."""
    if not {"day", "month"} & {*grouping.by}:
        yield from [(None, times)] if times.start < times.stop else []
        return
    earliest = (
        f"""SELECT min((SELECT min(period) FROM {table} AS t
            WHERE t.label = labels.label AND period >= {start})) AS at
            FROM labels WHERE {chosen.sql}"""
        for table, start in (("usage", f":at - :at % {QUARTER_HOUR}"), ("totals", ":at"))
    )
    sql = f"SELECT ifnull(min(at), {NO_LIMIT}) FROM ({' UNION ALL '.join(earliest)})"
    at = max(times.start, 0)
    while (first := max(number(db, sql, chosen.parameters | {"at": at}), at)) < times.stop:
        if first > _YEAR_9000:
            raise BadValue("a time is out of range")
        date, end = grouping.calendar.period_at(first // 10**6, is_month="day" not in grouping.by)
        yield date, range(first, at := min(end * 10**6, times.stop))
