"""Adds up rows of one file into summaries, and keeps those so that it need not again. It blocks.

Every few thousand rows, the writer saves their summary for each period of time: one for all of
them, and one for each tenant that has many. A full file also gets one for each run. A question
takes the saved summaries that lie whole within its range, and adds up only the rows that are left.
"""

import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from inferpulse.companion.store.cache_rows import add_up_cache
from inferpulse.companion.store.database import BadValue, as_json, each_of, insert, number, select
from inferpulse.companion.store.query.reader import Filter
from inferpulse.companion.store.query.selection import NO_LIMIT
from inferpulse.companion.store.rows import read_rows, timeline_from
from inferpulse.schema.cache_summary import CacheSummary
from inferpulse.schema.summary import MAX_CULPRITS, PROMPT_ADVICE, Losses, Summary, SummaryBuilder

SUMMED_AT_ONCE = 8192
# Each divides the next, so a saved summary never straddles two longer periods.
PERIODS_S = (1, 5, 15, 30, 60, 300, 900, 1800, 3600, 7200, 21600, 43200, 86400)
_LEAST_ROWS_FOR_A_SUMMARY = 256
_ROWS_FOR_A_PERIOD = 1500
# By name in a summary: the column, and how many of its units make one.
_MEASURES = {
    "duration_s": ("duration", 1e6),
    "ttft_s": ("ttft", 1e6),
    "time_per_output_token_s": ("token_time", 1e6),
    "input_tokens": ("input_tokens", 1),
    "output_tokens": ("output_tokens", 1),
}
# Below each limit, a value is rounded to a step of at most 1% of itself.
_STEPS = [
    (digit * 10**power * 100, step * 10**power)
    for power in range(13)
    for digit, step in ((2, 1), (5, 2), (10, 5))
]
_CHOSEN = "number, received_at, duration, ttft, token_time, input_tokens, output_tokens"

# By a run's number in the file, and a period's number.
Builders = defaultdict[tuple[int, int], SummaryBuilder]


class Question(NamedTuple):
    # On the table `runs`.
    runs: Filter
    tenant: str | None
    times: range
    # Each period of this many microseconds gets a summary of its own.
    period: int = NO_LIMIT
    # Without these, only outcomes, targets, times and each tenant's cache counts are sure to be
    # there.
    with_losses: bool = True
    with_measures: bool = True
    with_misses: bool = True


class _Saved(NamedTuple):
    number: int
    run: int
    first_row: int
    last_row: int
    first_at: int
    last_at: int


def add_up(db: sqlite3.Connection, question: Question) -> Builders:
    return _of_whole_file(db, question) or _of_parts(db, question)


def _of_whole_file(db: sqlite3.Connection, question: Question) -> Builders:
    builders: Builders = defaultdict(SummaryBuilder)
    if question.tenant is None and question.period == NO_LIMIT:
        sql = f"""SELECT run, hex(summary) FROM whole_runs JOIN runs USING (run)
            WHERE {question.runs.sql} AND last_row = (SELECT max(number) FROM requests)
            AND (SELECT min(received_at) FROM requests) >= {question.times.start}
            AND (SELECT max(received_at) FROM requests) < {question.times.stop}"""
        for run, content in select(db, tuple[int, str], sql, question.runs.parameters):
            builders[run, 0].add(_decode(content, question))
    return builders


def _of_parts(db: sqlite3.Connection, question: Question) -> Builders:
    times, period, runs = question.times, question.period, question.runs
    given = runs.parameters | {"tenant": question.tenant}
    sql = f"""SELECT summaries.rowid, run, first_row, last_row, first_at, last_at
        FROM summaries JOIN runs USING (run) WHERE tenant IS :tenant AND {runs.sql}"""
    saved, whole, left = select(db, _Saved, sql, given), [], list[Filter]()
    for one in saved:
        overlap = range(max(one.first_at, times.start), min(one.last_at + 1, times.stop))
        is_inside = one.first_at in times and one.last_at in times
        if is_inside and one.first_at // period == one.last_at // period:
            whole.append(one.number)
        elif overlap:
            rows = _rows(question, one.first_row, one.last_row, overlap)
            left.append(rows.also("run = :run", run=one.run))
    last_row = number(db, "SELECT max(number) FROM requests")
    left += (_rows(question, first, last, times) for first, last in _gaps(saved, last_row))
    builders = _add_up_rows(db, left, question)
    sql = f"SELECT run, first_at, hex(summary) FROM summaries WHERE rowid IN {each_of('whole')}"
    for run, first_at, content in select(db, tuple[int, int, str], sql, {"whole": as_json(whole)}):
        builders[run, first_at // period].add(_decode(content, question))
    return builders


def save_summaries(db: sqlite3.Connection, *, is_last: bool) -> None:
    """Of the rows that have none, if there are enough. `is_last` is when no more will follow."""
    least = _LEAST_ROWS_FOR_A_SUMMARY if is_last else SUMMED_AT_ONCE
    done = number(db, "SELECT last_summed FROM file")
    while (
        count := min(number(db, "SELECT max(number) FROM requests") - done, SUMMED_AT_ONCE)
    ) >= least:
        _save(db, done + 1, done + count)
        done += count
        db.execute("UPDATE file SET last_summed = ?", (done,))
    if is_last and done > SUMMED_AT_ONCE:
        by_run = _of_parts(db, Question(Filter(), None, range(-NO_LIMIT, NO_LIMIT))).items()
        last_row = number(db, "SELECT max(number) FROM requests")
        db.execute("DELETE FROM whole_runs")
        insert(db, "whole_runs", [(run, last_row, _encode(one)) for (run, _), one in by_run])


def _save(db: sqlite3.Connection, first_row: int, last_row: int) -> None:
    figures = f"""count(*), min(+received_at), max(+received_at)
        FROM requests CROSS JOIN labels USING (label)
        WHERE number BETWEEN {first_row} AND {last_row}"""
    sql = f"""SELECT NULL, {figures} UNION ALL SELECT tenant, {figures} AND tenant NOT NULL
        GROUP BY +tenant HAVING count(*) >= {_LEAST_ROWS_FOR_A_SUMMARY}"""
    for tenant, count, first_at, last_at in select(db, tuple[str | None, int, int, int], sql):
        least = (last_at - first_at) / 1e6 * _ROWS_FOR_A_PERIOD / count
        period = next((s for s in PERIODS_S if s >= least), PERIODS_S[-1]) * 1_000_000
        question = Question(Filter(), tenant, range(first_at, last_at + 1), period)
        rows = _rows(question, first_row, last_row, question.times)
        builders = _add_up_rows(db, [rows], question)
        sql = "SELECT run, period, min(received_at), max(received_at) FROM chosen GROUP BY 1, 2"
        values = (
            (tenant, run, first_row, last_row, first, last, _encode(builders[run, of_period]))
            for run, of_period, first, last in select(db, tuple[int, int, int, int], sql)
        )
        insert(
            db, "summaries (tenant, run, first_row, last_row, first_at, last_at, summary)", values
        )


def _encode(builder: SummaryBuilder) -> bytes:
    return zlib.compress(msgspec.json.encode(builder.build()))


def _decode(in_hex: str, question: Question) -> Summary:
    try:
        content = zlib.decompress(bytes.fromhex(in_hex))
    except zlib.error as error:
        raise BadValue(f"a summary cannot be read ({error})") from None
    summary = msgspec.json.decode(content, type=Summary)
    if not question.with_losses:
        summary.causes, summary.tenants, summary.victims, summary.culprits = [], [], [], []
    if summary.cache is not None and not question.with_misses:
        summary.cache = CacheSummary(summary.cache.tenants)
    if not question.with_measures:
        summary.distributions, summary.culprits = {}, []
    return summary


def _gaps(saved: list[_Saved], last_row: int) -> Iterator[tuple[int, int]]:
    """The first and last of each run of rows that has no summary."""
    done = 0
    for first, last in [*sorted({(s.first_row, s.last_row) for s in saved}), (last_row + 1, 0)]:
        if first > done + 1:
            yield done + 1, first - 1
        done = last


def _rows(question: Question, first_row: int, last_row: int, times: range) -> Filter:
    labels = question.runs
    if question.tenant is not None:
        labels = labels.also("tenant = :tenant", tenant=question.tenant)
    rows = labels.on_requests("requests.label").within(times)
    return rows.also(f"+number BETWEEN {first_row} AND {last_row}")


def _add_up_rows(db: sqlite3.Connection, parts: list[Filter], question: Question) -> Builders:
    """It leaves those rows in the temporary table `chosen`."""
    builders: Builders = defaultdict(SummaryBuilder)
    columns = f"{_CHOSEN}, outcome, reason, tenant, met_targets, miss_cause, delay_count, run"
    db.execute("DROP TABLE IF EXISTS temp.chosen")
    db.execute(f"CREATE TEMP TABLE chosen ({columns}, period)")
    for rows in parts:
        db.execute(
            f"""INSERT INTO chosen SELECT {columns}, received_at / {question.period}
            FROM requests CROSS JOIN labels USING (label) WHERE {rows.sql}""",
            rows.parameters,
        )
    if number(db, "SELECT max(rowid) FROM chosen"):
        _add_outcomes(db, builders)
        for key, cache in add_up_cache(db, with_misses=question.with_misses).items():
            builders[key].caches.append(cache)
        if question.with_measures:
            _add_measures(db, builders, 5 if question.with_losses else 3)
        if question.with_losses:
            _add_losses(db, builders)
    return builders


def _add_outcomes(db: sqlite3.Connection, builders: Builders) -> None:
    sql = """SELECT run, period, outcome, ifnull(reason, 'unknown'), count(*), count(delay_count),
        sum(iif(delay_count IS NULL, 0, duration)), min(received_at), max(received_at + duration)
        FROM chosen GROUP BY 1, 2, 3, 4"""
    found = select(db, tuple[int, int, str, str, int, int, int, int, int], sql)
    for run, period, outcome, reason, count, explained, duration, first_at, last_at in found:
        builder = builders[run, period]
        builder.outcomes[outcome][reason] += count
        builder.explained += explained
        builder.duration_s += duration / 1e6
        builder.times += first_at / 1e6, last_at / 1e6
    sql = """SELECT run, period, tenant, iif(met_targets, NULL, ifnull(miss_cause, 'unknown')),
        count(*) FROM chosen WHERE met_targets NOT NULL GROUP BY 1, 2, 3, 4"""
    for run, period, tenant, cause, count in select(
        db, tuple[int, int, str | None, str | None, int], sql
    ):
        builders[run, period].targets[tenant][cause] += count


def _add_measures(db: sqlite3.Connection, builders: Builders, how_many: int) -> None:
    for name, (column, units) in list(_MEASURES.items())[:how_many]:
        steps = (
            f"WHEN {column} < {end} THEN ({column} + {s // 2}) / {s} * {s}" for end, s in _STEPS
        )
        sql = f"""SELECT run, period, CASE {" ".join(steps)} ELSE {column} END,
            count(*), max({column}) FROM chosen
            WHERE outcome = 'completed' AND {column} NOT NULL GROUP BY 1, 2, 3"""
        largest: dict[tuple[int, int], int] = {}
        for run, period, value, count, most in select(db, tuple[int, int, int, int, int], sql):
            builders[run, period].values[name][value / units] += count
            largest[run, period] = max(most, largest.get((run, period), most))
        for key, most in largest.items():
            builders[key].note_largest(name, most / units)


def _add_losses(db: sqlite3.Connection, builders: Builders) -> None:
    db.execute("DROP TABLE IF EXISTS temp.losses")
    db.execute(
        """CREATE TEMP TABLE losses AS
        SELECT run, period, number, tenant, place, cause, lost, culprit, culprit_tenant
        FROM chosen CROSS JOIN delays USING (number) WHERE delay_count > 0"""
    )
    sums = "sum(lost), count(DISTINCT number) FROM losses"
    of_another = "culprit_tenant NOT NULL AND culprit_tenant IS NOT tenant"
    for field, key, condition in (
        ("causes", "cause", "cause NOT NULL"),
        ("tenants", "culprit_tenant", of_another),
        ("victims", "tenant", of_another),
    ):
        sql = f"SELECT run, period, {key}, {sums} WHERE {condition} GROUP BY 1, 2, 3"
        for run, period, name, lost, count in select(
            db, tuple[int, int, str | None, int, int], sql
        ):
            losses: Losses[str | None] = getattr(builders[run, period], field)
            losses.add(name, lost / 1e6, count)
    sql = f"""SELECT run, period, culprit, culprit_tenant, lost, requests FROM (
        SELECT run, period, culprit, culprit_tenant, sum(lost) AS lost,
            count(DISTINCT number) AS requests,
            row_number() OVER (PARTITION BY run, period ORDER BY sum(lost) DESC, culprit) AS place
        FROM losses WHERE culprit NOT NULL GROUP BY 1, 2, 3, 4) WHERE place <= {MAX_CULPRITS}"""
    found = select(db, tuple[int, int, str, str | None, int, int], sql)
    for run, period, culprit, tenant, lost, count in found:
        builders[run, period].culprits.add((culprit, tenant), lost / 1e6, count)
    # A request's advice is for the cause of its miss, or with no target for its largest delay.
    # SQLite takes `number` from the row that lost the largest share of its time.
    sql = """SELECT run, period, ifnull(miss_cause, cause), number,
        max(1.0 * lost / max(duration, 1)) FROM chosen CROSS JOIN delays USING (number)
        WHERE delay_count > 0 AND place = 0 AND met_targets IS NOT 1 GROUP BY 1, 2, 3"""
    worst = sorted(select(db, tuple[int, int, str, int, float], sql), key=lambda one: one[3])
    rows = read_rows(db, [one[3] for one in worst])
    for (run, period, cause, _, _), row in zip(worst, rows, strict=False):
        if (advice := timeline_from(row).advice) and advice != PROMPT_ADVICE:
            builders[run, period].advice[cause] = advice
