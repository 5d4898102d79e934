"""Keeps the folder within its size. A segment's usage is added to the totals before it goes.

Call these with the folder locked. They block, and raise one of `FILE_ERRORS`.
"""

import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from inferpulse.companion.store import database
from inferpulse.companion.store.database import DamagedFile, connect, number, select
from inferpulse.companion.store.history.folder import REFUSED, SERVED, HistoryFolder, kind_of
from inferpulse.companion.store.history.migration import migrate_totals
from inferpulse.companion.store.history.runs import Run, find_runs
from inferpulse.companion.store.query.reader import Tables
from inferpulse.companion.store.rows import (
    ADD_TO_PERIOD,
    SUMS_OF_USAGE,
    USAGE_COLUMNS,
    add_totals,
    read_totals,
)
from inferpulse.companion.store.saved_files import FormatError

# Of the limit. Refused requests have what served ones leave, so a flood of them deletes only them.
SERVED_SHARE = 7 / 8
# Totals are merged in time from this size on. Beyond twice that, they no longer count.
TOTALS_SHARE = 1 / 8
# A server that has stopped may be about to start again.
LIMIT_HOLDS_S = 7 * 86400
_DAY = 86400 * 10**6
# Tried in order until the totals fit: the time that one covers, and the age from which.
_MERGES = (
    *(("%Y%m%d%H", 35 * _DAY), ("%Y%m%d", 65 * _DAY), ("%Y%m%d%H", 0), ("%Y%m%d", 0)),
    *(("%Y%m", 65 * _DAY), ("%Y%m", 0)),
)
# Somewhere a month begins this long before or after it does in UTC.
_WIDEST_OFFSET_S = 14 * 3600


class _File(NamedTuple):
    # Oldest first, when sorted.
    turn: int
    path: Path
    size: int
    # The node that wrote it, and its limit if that was lately.
    writer: str | None
    max_bytes: int


def mark_newest(folder: HistoryFolder, segment: Path, run: Run) -> None:
    """Files are deleted in the order of their turns, since a clock can step back."""
    turn = max((one.turn for one in _files(folder, is_strict=False)), default=0) + 1
    with connect(segment, write=True) as db:
        sql = "UPDATE file SET turn = ?, writer = ?, max_bytes = ?"
        db.execute(sql, (turn, run.node, run.max_bytes))


def delete_oldest(folder: HistoryFolder, own: Run, growth: Mapping[str, int]) -> None:
    """It leaves room for each segment that is being written to grow, by its kind's `growth`."""
    runs = find_runs(folder)
    if any(found.writes_format_1 for found in runs):
        return  # it keeps its own files within its limit, and could not read our totals
    files, in_use = sorted(_files(folder)), {name for one in runs for name in one.run.segments}
    running = {own.node, *(found.run.node for found in runs)}
    limit = max(
        own.max_bytes or 0,
        *(found.run.max_bytes or 0 for found in runs),
        *(one.max_bytes for one in files if one.writer not in running),
        0,
    )
    used = sum(growth.get(kind_of(name), 0) for name in in_use if kind_of(name) == SERVED)
    for kind, share in ((SERVED, SERVED_SHARE), (REFUSED, 1)):
        of_kind = [one for one in files if kind_of(one.path.name) == kind]
        used += sum(one.size for one in of_kind)
        if kind == REFUSED:
            used += sum(growth.get(kind, 0) for name in in_use if kind_of(name) == kind)
        for one in (one for one in of_kind if one.path.name not in in_use):
            if used + _counted_totals(folder, limit) <= limit * share:
                break
            keep_usage(folder, one.path, limit)
            one.path.unlink()
            used -= one.size


def keep_usage(folder: HistoryFolder, segment: Path, limit: int) -> None:
    with Tables(segment).opened() as db:
        usage = read_totals(db)
    if not folder.totals.exists():
        database.create(folder.totals, int(limit * TOTALS_SHARE))
    migrate_totals(folder)
    with connect(folder.totals, write=True) as db:
        if db.execute("SELECT 1 FROM totals_from WHERE file = ?", (segment.name,)).fetchone():
            return  # by a process that died before it could delete the segment
        db.execute("INSERT INTO totals_from VALUES (?)", (segment.name,))
        add_totals(db, usage)
        if _used_bytes(db) > limit * TOTALS_SHARE:
            _shrink(db, limit * TOTALS_SHARE * 3 / 4)


def _files(folder: HistoryFolder, *, is_strict: bool = True) -> Iterator[_File]:
    """A later release's, or another user's, is not ours to delete or to count."""
    sql = "SELECT turn, counted_bytes, writer, max_bytes FROM file"
    for path in folder.segments():
        try:
            with connect(path) as db:
                found: list[tuple[int, int | None, str | None, int | None]] = []
                if database.version_of(db) > 1:
                    found = select(db, tuple[int, int | None, str | None, int | None], sql)
            status = path.stat()
        except DamagedFile:
            if is_strict:
                raise
        except (FormatError, PermissionError, FileNotFoundError):
            pass
        else:
            turn, counted_bytes, writer, max_bytes = found[0] if found else (0, None, None, None)
            is_recent = time.time() - status.st_mtime < LIMIT_HOLDS_S
            size = counted_bytes or status.st_size
            yield _File(turn, path, size, writer, (max_bytes or 0) * is_recent)


def _counted_totals(folder: HistoryFolder, limit: int) -> float:
    with suppress(FileNotFoundError):
        return min(folder.totals.stat().st_size, 2 * limit * TOTALS_SHARE)
    return 0


def _used_bytes(db: sqlite3.Connection) -> int:
    pages = "pragma_page_count, pragma_freelist_count, pragma_page_size"
    return number(db, f"SELECT (page_count - freelist_count) * page_size FROM {pages}")


def _shrink(db: sqlite3.Connection, size: float) -> None:
    """It gives up only time, and never the hours in which a month may begin."""

    def date(form: str, of: str, later_s: int = 0) -> str:
        return f"strftime('{form}', {of} / 1000000 + {later_s}, 'unixepoch')"

    newest = number(db, "SELECT max(last_at) FROM totals")
    months = date("%Y%m", "period", -_WIDEST_OFFSET_S), date("%Y%m", "last_at", _WIDEST_OFFSET_S)
    for form, age in _MERGES:
        chosen = f"FROM totals WHERE last_at <= {newest - age} AND {' = '.join(months)}"
        db.execute(
            f"""CREATE TEMP TABLE merged AS SELECT label, min(period), min(first_at), max(last_at),
            {SUMS_OF_USAGE} {chosen} GROUP BY label, {date(form, "period")}"""
        )
        db.execute(f"DELETE {chosen}")
        sql = f"INSERT INTO totals ({USAGE_COLUMNS}) SELECT * FROM merged WHERE 1 {ADD_TO_PERIOD}"
        db.execute(sql)
        db.execute("DROP TABLE merged")
        if _used_bytes(db) <= size:
            return
