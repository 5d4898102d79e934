"""What the requests of a range of time add up to: for each run, or for each interval. It blocks."""

import math
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from inferpulse.companion.store.database import from_micro, select
from inferpulse.companion.store.query.reader import Filter, Reader
from inferpulse.companion.store.query.requests import find_all
from inferpulse.companion.store.query.runs import Run, read_advice, read_starts
from inferpulse.companion.store.query.selection import Selection
from inferpulse.companion.store.query.summing import PERIODS_S, Question, add_up
from inferpulse.companion.store.query.usage import count_without_rows
from inferpulse.schema.cache_summary import hit_ratios
from inferpulse.schema.summary import (
    MAX_EVENTS,
    MEASURES,
    PERCENTILES,
    Summary,
    SummaryBuilder,
    merge,
)
from inferpulse.schema.timeline import Count, SavedEvent, UnixTime

MAX_POINTS = 120


class SummaryAnswer(Struct, kw_only=True):
    """What `/pulse/summary` serves."""

    nodes: list[Summary]
    total: Summary
    # The time of the oldest row that is kept, and the requests of the range whose rows are not.
    oldest_at: UnixTime | None = None
    expired: Count = 0
    problems: list[str] | UnsetType = UNSET


def summarize(reader: Reader, selection: Selection) -> SummaryAnswer:
    question = Question(reader.runs(selection.node), selection.tenant, selection.microseconds)
    by_run: defaultdict[Run, SummaryBuilder] = defaultdict(SummaryBuilder)
    for run, _, part in _parts(reader, question):
        by_run[run].add(part)
    if selection.tenant is not None:
        of_all = question._replace(tenant=None, with_measures=False, with_misses=False)
        for run, _, part in _parts(reader, of_all):
            for loss in (one for one in part.tenants if one.tenant == selection.tenant):
                by_run[run].cost_others.add(None, loss.seconds, loss.requests)
    for tables in reader.tables:
        events = reader.read(tables, read_events, question.runs.within(question.times, "time"))
        for run, event in events or ():
            by_run[run].events.append(event)
    if selection.tenant is None:
        for run, advice in read_advice(reader, selection).items():
            if run in by_run:
                by_run[run].replayed.append(advice)
    nodes = [builder.build(*run) for run, builder in by_run.items()]
    culprits = [one for node in nodes for one in node.culprits]
    found = find_all(reader, [one.request_id for one in culprits])
    prompts = {timeline.id: timeline.input_tokens for timeline in found}
    for one in culprits:
        one.input_tokens = prompts.get(one.request_id)
    total, oldest, expired = merge(nodes), oldest_at(reader), count_without_rows(reader, selection)
    problems = reader.problems or UNSET
    return SummaryAnswer(
        nodes=nodes, total=total, oldest_at=oldest, expired=expired, problems=problems
    )


def trend(reader: Reader, selection: Selection) -> dict[str, Any]:
    """What `/pulse/trend` serves. The selection has both ends of its range."""
    since, until, day = selection.since or 0.0, selection.until or 0.0, PERIODS_S[-1]
    least = (until - since) / (MAX_POINTS - 1)
    interval = next((s for s in PERIODS_S if s >= least), math.ceil(least / day) * day)
    about = reader.runs(selection.node), selection.tenant, selection.microseconds
    by_number: defaultdict[int, SummaryBuilder] = defaultdict(SummaryBuilder)
    question = Question(*about, interval * 10**6, with_losses=False, with_misses=False)
    for _, number, part in _parts(reader, question):
        by_number[number].add(part)
    numbers = range(math.floor(since / interval), math.ceil(until / interval))
    return {
        "since": since,
        "until": until,
        "interval_s": interval,
        "sampled": False,
        "oldest_at": oldest_at(reader),
        "runs": read_starts(reader, selection),
        "points": [{"time": n * interval, **_point(by_number[n].build())} for n in numbers],
        **({"problems": reader.problems} if reader.problems else {}),
    }


def cache_report(reader: Reader, selection: Selection) -> dict[str, Any]:
    """What `/pulse/cache` serves."""
    about = reader.runs(selection.node), selection.tenant, selection.microseconds
    parts = _parts(reader, Question(*about, with_losses=False, with_measures=False))
    return {
        **merge(part for _, _, part in parts).describe_cache(),
        "oldest_at": oldest_at(reader),
        "expired": count_without_rows(reader, selection),
        **({"problems": reader.problems} if reader.problems else {}),
    }


def oldest_at(reader: Reader) -> float | None:
    sql = "SELECT min(received_at) FROM requests"
    found = (reader.read(tables, select, tuple[int | None], sql) for tables in reader.tables)
    return from_micro(min((r[0][0] for r in found if r and r[0][0] is not None), default=None))


def read_events(
    db: sqlite3.Connection, chosen: Filter, most: int = 10 * MAX_EVENTS
) -> list[tuple[Run, SavedEvent]]:
    """The latest. `chosen` is on `events` joined with `runs`."""
    sql = f"""SELECT json_array(node, node_id), event FROM events JOIN runs USING (run)
        WHERE {chosen.sql} ORDER BY time DESC LIMIT {most}"""
    found = select(db, tuple[Run, str], sql, chosen.parameters)
    return [(run, msgspec.json.decode(text, type=SavedEvent)) for run, text in found]


def _parts(reader: Reader, question: Question) -> Iterator[tuple[Run, int, Summary]]:
    def read(db: sqlite3.Connection) -> list[tuple[Run, int, Summary]]:
        sql = "SELECT run, json_array(node, node_id) FROM runs"
        runs, builders = dict(select(db, tuple[int, Run], sql)), add_up(db, question)
        return [(runs.get(run, (None, None)), n, one.build()) for (run, n), one in builders.items()]

    for tables in reader.tables:
        yield from reader.read(tables, read) or ()
    reader.note_missing_rows()


def _point(summary: Summary) -> dict[str, Any]:
    found = ((name, summary.distributions[name]) for name in MEASURES[:3])
    return {
        **{name: getattr(summary, name) for name in ("requests", "unsuccessful", "met", "missed")},
        **{
            name: {f"p{p}": getattr(one, f"p{p}") for p in PERCENTILES} if one.count else None
            for name, one in found
        },
        "cache": hit_ratios(summary.cache),
    }
