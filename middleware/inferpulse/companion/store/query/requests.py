"""Finds requests, by an id or by a search. It blocks."""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from msgspec import UNSET, Struct

from inferpulse.companion.store.database import as_json, each_of, number, select
from inferpulse.companion.store.query.reader import Filter, Reader, Tables
from inferpulse.companion.store.query.selection import NO_LIMIT, Position, Search
from inferpulse.companion.store.rows import read_rows
from inferpulse.schema.text import clean_name, clean_text, kept_forms
from inferpulse.schema.timeline import Count, Timeline

_ID_COLUMNS = ("id", "client_id", "response_id")
# Fewer matches than this are quicker to sort than to meet in the order of their durations.
_FEW = 2000


class Page(Struct, omit_defaults=True):
    """What `/pulse/requests` serves."""

    requests: list[Timeline]
    matched: Count
    next: str | None = None
    silent_workers: Count = 0
    problems: list[str] = []


def search(reader: Reader, wanted: Search) -> Page:
    labels, matched, in_memory = _labels(reader, wanted), 0, list[tuple[str, int]]()
    best: list[tuple[Position, int, Tables]] = []
    # Memory and then the newest files, whose best rows spare most of the others a second look.
    for tables in sorted(reader.tables, key=lambda tables: tables.is_memory)[::-1]:
        floor = best[-1][0].key if len(best) > wanted.limit else -NO_LIMIT
        ranked = reader.read(tables, _rank, tables, labels, wanted, floor, in_memory)
        count, hits = ranked or (0, [])
        if tables.is_memory:
            rows = _filter(labels, wanted, by_duration=False)
            sql = f"SELECT id, received_at FROM requests WHERE {rows.sql}"
            in_memory = reader.read(tables, select, tuple[str, int], sql, rows.parameters) or []
        matched += count
        best += [(position, row, tables) for position, row in hits]
        best = sorted(best, key=lambda hit: hit[0], reverse=True)[: wanted.limit + 1]
    listed, chosen = best[: wanted.limit], defaultdict(list)
    for _, row, tables in listed:
        chosen[tables].append(row)
    by_id = {one.id: one for tables in chosen for one in _timelines(reader, tables, chosen[tables])}
    requests = [by_id[position.id] for position, _, _ in listed if position.id in by_id]
    for timeline in requests:
        timeline.events = timeline.omitted_events = UNSET
    reader.note_missing_rows()
    following = listed[-1][0].as_text() if len(best) > len(listed) else None
    return Page(requests, matched, following, problems=reader.problems)


def find(reader: Reader, any_id: str) -> Timeline | None:
    """The best of the requests with that id. It may be any server's."""
    # Every file is asked, so this statement is one that SQLite prepares quickly.
    forms = {f"form_{n}": form for n, form in enumerate(kept_forms(any_id))}
    named = " OR ".join(f"{column} = :{form}" for column in _ID_COLUMNS for form in forms)
    sql = f"""SELECT number FROM requests WHERE {named}
        ORDER BY id = :typed DESC, +received_at DESC, seq DESC LIMIT 1"""
    found = best_first(_read_each(reader, sql, forms | {"typed": any_id}), any_id)
    if not found:
        reader.note_missing_rows()
    return found[0] if found else None


def find_all(reader: Reader, ids: Collection[str]) -> list[Timeline]:
    """By our ids."""
    sql = f"SELECT number FROM requests WHERE id IN {each_of('ids')}"
    return _read_each(reader, sql, {"ids": as_json(list(ids))}) if ids else []


def best_first(timelines: Iterable[Timeline], any_id: str) -> list[Timeline]:
    """Which request an id means: the one with our id, and then the newest."""
    return sorted(distinct(timelines), key=lambda one: (one.id != any_id, -(one.received_at or 0)))


def distinct(timelines: Iterable[Timeline]) -> list[Timeline]:
    """Of several records of one request, the first that has an outcome, or else the latest."""

    def fullness(one: Timeline) -> tuple[bool, float]:
        return one.outcome is not None, 0 if one.outcome else one.duration_s or 0

    by_id: dict[str, Timeline] = {}
    for one in timelines:
        by_id[one.id] = max(by_id.get(one.id, one), one, key=fullness)
    return list(by_id.values())


def _read_each(reader: Reader, sql: str, parameters: dict[str, Any]) -> list[Timeline]:
    """The rows whose numbers `sql` gives, from all the tables."""

    def read(db: sqlite3.Connection, tables: Tables) -> list[Timeline]:
        numbers = [row for (row,) in select(db, tuple[int], sql, parameters)]
        return tables.timelines(read_rows(db, numbers)) if numbers else []

    return [one for tables in reader.tables for one in reader.read(tables, read, tables) or ()]


def _timelines(reader: Reader, tables: Tables, numbers: list[int]) -> list[Timeline]:
    return reader.read(tables, lambda db: tables.timelines(read_rows(db, numbers))) or []


def _with_id(rows: Filter, columns: Iterable[str], typed: str) -> Filter:
    name = "_".join(columns)
    each = (f"SELECT number FROM requests WHERE {column} IN {each_of(name)}" for column in columns)
    return rows.also(
        f"number IN ({' UNION ALL '.join(each)})", **{name: as_json(kept_forms(typed))}
    )


def _has_id(wanted: Search) -> bool:
    return bool(wanted.ids or wanted.any_id or wanted.client_id or wanted.session)


def _labels(reader: Reader, wanted: Search) -> Filter:
    labels = reader.labels(wanted, of_any_server=_has_id(wanted))
    if wanted.outcomes:
        labels = labels.also(f"outcome IN {each_of('outcomes')}", outcomes=as_json(wanted.outcomes))
    if wanted.model is not None:
        labels = labels.also("model = :model", model=clean_text(wanted.model))
    return labels


def _filter(labels: Filter, wanted: Search, *, by_duration: bool) -> Filter:
    """A plus keeps SQLite from a column's index, where another is better."""
    plus = "+" if _has_id(wanted) or by_duration else ""
    rows = labels.on_requests(f"{plus}label").within(wanted.microseconds, f"{plus}received_at")
    if wanted.ids:
        rows = rows.also(f"id IN {each_of('ids')}", ids=as_json(wanted.ids))
    if wanted.any_id is not None:
        rows = _with_id(rows, _ID_COLUMNS, wanted.any_id)
    if wanted.client_id is not None:
        rows = _with_id(rows, ["client_id"], wanted.client_id)
    if wanted.session:
        sql = "number IN (SELECT number FROM requests WHERE session = :session)"
        rows = rows.also(sql, session=clean_name(wanted.session))
    if wanted.min_duration:
        sql = f"{'' if by_duration else '+'}duration >= :shortest"
        rows = rows.also(sql, shortest=round(wanted.min_duration * 1e6))
    return rows


def _count(db: sqlite3.Connection, tables: Tables, labels: Filter, wanted: Search) -> int:
    ends = "SELECT (SELECT min(received_at) FROM requests), (SELECT max(received_at) FROM requests)"
    ((first, last),), times = select(db, tuple[int | None, int | None], ends), wanted.microseconds
    if first is None or last is None or last < times.start or first >= times.stop:
        return 0
    is_inside = first in times and last in times and not _has_id(wanted)
    rows = _filter(labels, wanted, by_duration=is_inside and bool(wanted.min_duration))
    sql = f"SELECT count(*) FROM requests WHERE {rows.sql}"
    if is_inside and not wanted.min_duration and labels == Filter():
        sql = "SELECT count(*) FROM requests"
    elif is_inside and not wanted.min_duration and not tables.is_memory:
        sql = f"SELECT sum(requests) FROM usage WHERE {labels.on_requests().sql}"
    return number(db, sql, rows.parameters)


def _rank(
    db: sqlite3.Connection,
    tables: Tables,
    labels: Filter,
    wanted: Search,
    floor: int,
    in_memory: list[tuple[str, int]],
) -> tuple[int, list[tuple[Position, int]]]:
    """How many match besides those in memory, and the first of them whose key is `floor` or more.

    The indexes hold both keys, so only the last statement reads rows, and only those it lists."""
    if not (count := _count(db, tables, labels, wanted)):
        return 0, []
    by_duration = wanted.slowest_first if count > _FEW else bool(wanted.min_duration)
    rows = _filter(labels, wanted, by_duration=by_duration and not _has_id(wanted))
    key = "duration" if wanted.slowest_first else "received_at"
    key = f"+{key}" if _has_id(wanted) or by_duration != wanted.slowest_first else key
    if in_memory and (repeated := _numbers_of(db, in_memory)):
        sql = f"SELECT count(*) FROM requests NOT INDEXED WHERE {rows.sql} AND number IN "
        count -= number(db, sql + each_of("again"), rows.parameters | {"again": as_json(repeated)})
        rows = rows.also(f"+number NOT IN {each_of('again')}", again=as_json(repeated))
    if not count or number(db, f"SELECT max({key.lstrip('+')}) FROM requests") < floor:
        return count, []
    after = wanted.after or Position(NO_LIMIT, 0, 0, "")
    given = rows.parameters | after._asdict() | {"floor": floor}
    sql = f"""SELECT {key} FROM requests WHERE {key} >= :floor AND {key} < :key AND {rows.sql}
        ORDER BY {key} DESC LIMIT 1 OFFSET {wanted.limit}"""
    given["floor"] = max([floor, *(last for (last,) in select(db, tuple[int], sql, given))])
    order = f"+{key}, +received_at, seq, id"
    sql = f"""SELECT json_array({order}), number FROM requests
        WHERE {key} >= :floor AND {key} <= :key AND {rows.sql}
        AND ({order}) < (:key, :received_at, :seq, :id)
        ORDER BY {order.replace(",", " DESC,")} DESC LIMIT {wanted.limit + 1}"""
    return count, select(db, tuple[Position, int], sql, given)


def _numbers_of(db: sqlite3.Connection, requests: list[tuple[str, int]]) -> list[int]:
    """`requests` are ids, with their times of receipt. Most files are older than all of them."""
    newest = number(db, "SELECT max(received_at) FROM requests")
    ids = as_json([one for one, received_at in requests if received_at <= newest])
    sql = f"SELECT number FROM requests WHERE id IN {each_of('ids')}"
    return [row for (row,) in select(db, tuple[int], sql, {"ids": ids})]
