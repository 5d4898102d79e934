"""The runs of a range of time, with what a replay or a comparison needs of them. It blocks."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from inferpulse.companion.analysis.steps.totals import StepTotals
from inferpulse.companion.store.database import from_micro, select, version_of
from inferpulse.companion.store.history.segment import rows_in_flight
from inferpulse.companion.store.query.reader import Filter, Reader
from inferpulse.companion.store.query.selection import Selection
from inferpulse.companion.store.rows import (
    LABEL_AND_COLUMNS,
    Columns,
    Label,
    Row,
    read_detail,
)
from inferpulse.companion.store.run_notes import NoteKind, has_notes
from inferpulse.schema.runs import (
    MAX_REPLAYED,
    RecordedRequest,
    RecordedRun,
    RunDetail,
    RunsAnswer,
    Setup,
    StepTotal,
)
from inferpulse.schema.timeline import UNFINISHED

# A node's name and id.
Run = tuple[str | None, str | None]
# Of one file's notes of steps, about this many are read, evenly spread.
_STEP_NOTES = {"steps": 200, "requests": 2000}
_MAX_STARTS = 100
_RUN = "json_array(node, node_id)"
_decode_steps = msgspec.json.Decoder(list[StepTotal]).decode


def read_runs(reader: Reader, selection: Selection, detail: RunDetail) -> RunsAnswer:
    """Those that had a request in the range, or started in it. `selection.tenant` is not used."""
    runs, times = reader.runs(selection.node), selection.microseconds
    found: dict[Run, RecordedRun] = {}

    def run_of(key: Run) -> RecordedRun:
        return found.get(key) or found.setdefault(key, RecordedRun(node=key[0], node_id=key[1]))

    quarters = defaultdict[tuple[Run, int], list[tuple[int, int, int]]](list)
    for tables in reader.tables:
        for key, period, *figures in reader.read(tables, _read_traffic, runs, times) or ():
            quarters[key, period].append((figures[0], figures[1], figures[2]))
    for (key, _), parts in sorted(quarters.items(), key=lambda item: item[0][1]):
        firsts, lasts, counts = zip(*parts, strict=True)
        run_of(key).traffic.append((min(firsts) / 1e6, max(lasts) / 1e6, sum(counts)))
    setups = _read_setups(reader, runs)
    # Of a run's setups, the last that it had in the range.
    for key, started_at, seen_at, setup in sorted(setups, key=lambda one: one[2]):
        is_wanted = key in found or started_at in times
        if is_wanted and ((run := run_of(key)).setup is None or seen_at < times.stop):
            run.started_at, run.setup = started_at / 1e6, setup
    if detail != "setup":
        totals = defaultdict[Run, StepTotals](StepTotals)
        for tables in reader.tables:
            reader.read(tables, _add_steps, runs, times, _STEP_NOTES[detail], totals)
        for key in totals.keys() & found:
            found[key].steps = totals[key].as_list()
    if detail == "requests":
        for key, requests in _read_requests(reader, selection).items():
            run_of(key).requests = requests
    reader.note_missing_rows()
    return RunsAnswer(sorted(found.values(), key=lambda run: run.began_at), reader.problems)


def read_starts(reader: Reader, selection: Selection) -> list[dict[str, Any]]:
    """The last runs that started in the range, each with what it changed from the one before."""
    runs = reader.runs(selection.node)
    setups = _read_setups(reader, runs)
    latest = {key: (at, setup) for key, at, _, setup in sorted(setups, key=lambda one: one[1:3])}
    starts = []
    before: Setup | None = None
    for (node, node_id), (at, setup) in latest.items():
        if at in selection.microseconds:
            changed = list(before.changes_to(setup)) if before else []
            starts.append({"time": at / 1e6, "node": node, "node_id": node_id, "changed": changed})
        before = setup
    return starts[-_MAX_STARTS:]


def read_advice(reader: Reader, selection: Selection) -> dict[Run, tuple[float, str]]:
    """For each run, the last that came of a replay which lay mostly in the range. With its time."""
    chosen = reader.runs(selection.node).within(selection.microseconds, "(since + until) / 2")

    def read(db: sqlite3.Connection) -> list[tuple[int, Run, str]]:
        sql = f"""SELECT max(until), {_RUN}, json_extract(content, '$')
            {_notes("advice", chosen)} GROUP BY run"""
        return select(db, tuple[int, Run, str], sql, chosen.parameters) if has_notes(db) else []

    found = [one for tables in reader.tables for one in reader.read(tables, read) or ()]
    return {run: (at / 1e6, text) for at, run, text in sorted(found, key=lambda one: one[0])}


def _notes(kind: NoteKind, chosen: Filter) -> str:
    return f"FROM run_notes JOIN runs USING (run) WHERE kind = '{kind}' AND {chosen.sql}"


def _overlapping(chosen: Filter, times: range, first: str, last: str) -> Filter:
    return chosen.also(f"{last} >= :start AND {first} < :stop", start=times.start, stop=times.stop)


def _read_traffic(
    db: sqlite3.Connection, runs: Filter, times: range
) -> list[tuple[Run, int, int, int, int]]:
    chosen = _overlapping(runs, times, "first_at", "last_at")
    sql = f"""SELECT {_RUN}, period, min(first_at), max(last_at), sum(requests) FROM usage
        JOIN labels USING (label) JOIN runs USING (run) WHERE {chosen.sql} GROUP BY run, period"""
    return select(db, tuple[Run, int, int, int, int], sql, chosen.parameters)


def _read_setups(reader: Reader, runs: Filter) -> list[tuple[Run, int, int, Setup]]:
    sql = f"SELECT {_RUN}, since, until, content {_notes('setup', runs)}"

    def read(db: sqlite3.Connection) -> list[tuple[Run, int, int, Setup]]:
        return (
            select(db, tuple[Run, int, int, Setup], sql, runs.parameters) if has_notes(db) else []
        )

    return [one for tables in reader.tables for one in reader.read(tables, read) or ()]


def _add_steps(
    db: sqlite3.Connection, runs: Filter, times: range, most: int, totals: dict[Run, StepTotals]
) -> None:
    if not has_notes(db):
        return
    chosen = _overlapping(runs, times, "since", "until")
    numbered = f"""SELECT run_notes.rowid AS note, row_number() OVER (PARTITION BY run) AS place,
        count(*) OVER (PARTITION BY run) / {most} + 1 AS stride {_notes("steps", chosen)}"""
    sql = f"""SELECT {_RUN}, stride, content FROM ({numbered})
        JOIN run_notes ON run_notes.rowid = note JOIN runs USING (run) WHERE place % stride = 0"""
    for run, stride, content in select(db, tuple[Run, int, str], sql, chosen.parameters):
        totals[run].merge(_decode_steps(content), stride)


def _read_requests(reader: Reader, selection: Selection) -> dict[Run, list[RecordedRequest]]:
    """With those in flight, which are part of the demand."""
    runs, times = reader.runs(selection.node), selection.microseconds
    by_id: dict[str, tuple[Run, RecordedRequest]] = {}

    def read(db: sqlite3.Connection) -> None:
        if version_of(db) == 1:
            return
        for row in _rows(db, runs, times, MAX_REPLAYED + 1 - len(by_id)):
            is_known = row.columns.id in by_id and by_id[row.columns.id][1].outcome != UNFINISHED
            if not is_known and (request := _recorded(row)) is not None:
                by_id[row.columns.id] = (row.label.node, row.label.node_id), request

    for tables in reader.tables:
        if len(by_id) <= MAX_REPLAYED:
            reader.read(tables, read)
    if len(by_id) > MAX_REPLAYED:
        reader.note(f"the range has over {MAX_REPLAYED:,} requests, and the rest are left out")
    by_run = defaultdict(list)
    for run, request in sorted(by_id.values(), key=lambda one: one[1].received_at):
        by_run[run].append(request)
    return by_run


def _rows(db: sqlite3.Connection, runs: Filter, times: range, most: int) -> Iterator[Row]:
    chosen = runs.within(times)
    sql = f"""SELECT {LABEL_AND_COLUMNS}, hex(detail) FROM requests CROSS JOIN labels USING (label)
        CROSS JOIN runs USING (run) WHERE {chosen.sql} ORDER BY received_at LIMIT {most}"""
    for label, columns, detail in select(db, tuple[Label, Columns, str], sql, chosen.parameters):
        yield Row(label, columns, [], bytes.fromhex(detail))
    wanted = select(db, tuple[Any], f"SELECT node_id FROM runs WHERE {runs.sql}", runs.parameters)
    for row in rows_in_flight(db):
        if row.columns.received_at in times and (row.label.node_id,) in wanted:
            yield row


def _recorded(row: Row) -> RecordedRequest | None:
    """`None` for a row of a journal, an incident, or a release that kept no demand."""
    detail = read_detail(row.detail) if row.detail.startswith(b"z") else None
    if detail is None or detail.demand is None:
        return None
    label, columns = row.label, row.columns
    return RecordedRequest(
        columns.received_at / 1e6,
        *(label.tenant, detail.priority, detail.operation, label.outcome, columns.reason),
        None if columns.met_targets is None else bool(columns.met_targets),
        *(from_micro(columns.ttft), from_micro(columns.token_time), columns.duration / 1e6),
        *(columns.cached_tokens, columns.output_tokens, detail.demand),
    )
