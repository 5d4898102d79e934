"""Finds requests in history, by id or by a search."""

import heapq
import itertools
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from inferpulse.companion.analysis.requests.search import Listed, Search, SearchResult
from inferpulse.companion.store.history.database import as_json, each_of, ints, select
from inferpulse.companion.store.history.indexing import CANDIDATE_ROWS, id_parameters, may_have
from inferpulse.companion.store.history.reader import EVERY_ROW, Filter, Reader, Table, within
from inferpulse.companion.store.history.rows import COLUMNS, Timeline, timeline_from

# A search with no time and no id is what a screen repeats, so it looks no further back.
RECENT_ROWS = 10_000
_ROWS_AT_ONCE = 50
_ANY_ID = ":any_id IN (id, client_id, response_id)"


def find(reader: Reader, any_id: str) -> Timeline | None:
    """By our id, else the newest with that id. It may be any server's."""
    wanted = EVERY_ROW.also(_ANY_ID, any_id=any_id)
    newest = "ORDER BY id = :any_id DESC, received_at DESC LIMIT 1"
    return best_match(list(_with_ids(reader, [any_id], wanted, newest)), any_id)


def find_all(reader: Reader, ids: Collection[str]) -> list[Timeline]:
    """By our ids."""
    wanted = EVERY_ROW.also(f"id IN {each_of('wanted')}")
    return list(_with_ids(reader, ids, wanted, "")) if ids else []


def best_match(found: list[Timeline], any_id: str) -> Timeline | None:
    """Of several records of one request, the first that has an outcome, or else the longest."""

    def rank(one: Timeline) -> tuple[bool, float, bool, float]:
        has_ended = one.get("outcome") is not None
        so_far = 0 if has_ended else one.get("duration_s") or 0
        return one["id"] == any_id, round(one.get("received_at") or 0, 6), has_ended, so_far

    return max(found, key=rank, default=None)


def search(reader: Reader, wanted: Search, recent: SearchResult) -> SearchResult:
    """What to add to `recent`, which is memory's answer."""
    in_memory, is_full = recent.in_memory, len(recent.requests) == wanted.limit
    floor = round(wanted.rank(recent.requests[-1])[0] * 1e6) if is_full else None
    if not (wanted.has_range or _ids_in(wanted)):
        wanted = msgspec.structs.replace(wanted, since=_start_of_recent(reader))
    matched, ranked = 0, list[tuple[int, int, int]]()
    tables = reader.tables(wanted.microseconds)
    for number, table in enumerate(tables):
        rows, extent = _filter(reader, wanted, table), table.extent
        known = [key for key, at in in_memory.items() if extent.first_at <= at <= extent.last_at]
        if known:
            rows = rows.also(f"id NOT IN {each_of('known')}", known=as_json(known))
        floor = ranked[-1][0] if len(ranked) == wanted.limit else floor
        count, best = reader.read(table.path, _rank, table, rows, wanted, floor) or (0, [])
        matched += count
        ranked = heapq.nlargest(wanted.limit, [*ranked, *((k, -number, row) for k, row in best)])
    chosen: defaultdict[Table, list[int]] = defaultdict(list)
    for _, number, row in ranked:
        chosen[tables[-number]].append(row)
    listed = [one for table, numbers in chosen.items() for one in _listed(reader, table, numbers)]
    return SearchResult(listed, matched, problems=reader.problems)


def select_timelines(db: sqlite3.Connection, table: str, rows: Filter, rest: str) -> list[Timeline]:
    found = select(db, COLUMNS, f"FROM {table} WHERE {rows.sql} {rest}", rows.parameters)
    return list(map(timeline_from, found))


def _with_ids(reader: Reader, ids: Collection[str], rows: Filter, rest: str) -> Iterator[Timeline]:
    for path in reader.segments:
        for name in reader.table_names(path):
            yield from reader.read(path, _select_by_ids, name, ids, rows, rest) or ()


def _select_by_ids(
    db: sqlite3.Connection, table: str, ids: Collection[str], rows: Filter, rest: str
) -> list[Timeline]:
    if table == "requests" and len(ids) == 1 and not may_have(db, *ids):
        return []
    return select_timelines(db, table, _through_index(rows, table, ids), rest)


def _through_index(rows: Filter, table: str, ids: Collection[str]) -> Filter:
    return rows.also(CANDIDATE_ROWS if table == "requests" else "1", **id_parameters(ids))


def _ids_in(wanted: Search) -> Collection[str]:
    one = wanted.any_id or wanted.client_id
    return wanted.ids or ([one] if one else [])


def _filter(reader: Reader, wanted: Search, table: Table) -> Filter:
    if ids := _ids_in(wanted):  # as in `find`, of any server
        rows = reader.of_nodes(wanted.node) if wanted.node else EVERY_ROW
        rows = _through_index(within(rows, wanted.microseconds, "+received_at"), table.name, ids)
        rows = rows if wanted.tenant is None else rows.with_text("tenant", wanted.tenant)
    else:
        rows = reader.rows(wanted, table)
    if wanted.ids:
        rows = rows.also(f"id IN {each_of('wanted')}")
    if wanted.any_id is not None:
        rows = rows.also(_ANY_ID, any_id=wanted.any_id)
    if wanted.client_id is not None:
        rows = rows.also("client_id = :client_id", client_id=wanted.client_id)
    if wanted.outcomes:
        rows = rows.with_text("outcome", *wanted.outcomes)
    if wanted.model is not None:
        rows = rows.with_text("model", wanted.model)
    if wanted.min_duration:
        rows = rows.also("duration >= :shortest", shortest=round(wanted.min_duration * 1e6))
    return rows


def _rank(
    db: sqlite3.Connection, table: Table, rows: Filter, wanted: Search, floor: int | None
) -> tuple[int, list[tuple[int, ...]]]:
    """How many match, and the sort key and number of the first of them that are above `floor`."""
    sql = f"SELECT count(*) FROM {table.name} WHERE {rows.sql}"
    if not (count := db.execute(sql, rows.parameters).fetchone()[0]):
        return 0, []
    key = "duration" if wanted.slowest_first else "received_at"
    if floor is not None:
        rows = rows.also(f"{key} >= :floor", floor=floor)
    order = f"+{key}" if _ids_in(wanted) else key
    rest = f"FROM {table.name} WHERE {rows.sql} ORDER BY {order} DESC LIMIT {wanted.limit}"
    return count, select(db, ints(key, "rowid"), rest, rows.parameters)


def _listed(reader: Reader, table: Table, numbers: list[int]) -> list[Listed]:
    def read(db: sqlite3.Connection, some: list[int]) -> list[Listed]:
        rest = f"FROM {table.name} WHERE rowid IN {each_of('rows')}"
        found = select(db, COLUMNS, rest, {"rows": as_json(some)})
        return [Listed.of(_without_events(timeline_from(row))) for row in found]

    # A few at a time, since the file's writer waits while we have it open.
    parts = (numbers[at : at + _ROWS_AT_ONCE] for at in range(0, len(numbers), _ROWS_AT_ONCE))
    return list(itertools.chain(*(reader.read(table.path, read, some) or () for some in parts)))


def _without_events(timeline: Timeline) -> Timeline:
    del timeline["events"], timeline["omitted_events"]
    return timeline


def _start_of_recent(reader: Reader) -> float | None:
    """A time after which there are at least `RECENT_ROWS`, if there are that many."""
    tables = sorted(reader.tables(), key=lambda table: -table.extent.first_at)
    counts = itertools.accumulate(table.extent.rows for table in tables)
    starts = [t.extent.first_at for t, n in zip(tables, counts, strict=True) if n >= RECENT_ROWS]
    large = [table for table in tables if table.extent.rows > RECENT_ROWS]
    if latest := max(large, key=lambda table: table.extent.last_at, default=None):
        starts += _nth_newest(reader, latest.path, latest.name)
    return max(starts) / 1e6 if starts else None


def _nth_newest(reader: Reader, path: Path, table: str) -> list[int]:
    rest = f"FROM {table} ORDER BY received_at DESC LIMIT 1 OFFSET {RECENT_ROWS - 1}"
    return [at for (at,) in reader.read(path, select, ints("received_at"), rest, {}) or ()]
