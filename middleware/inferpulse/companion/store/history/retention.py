"""Keeps the folder within its size. A segment's usage is added to the totals before it goes."""

import sqlite3
from collections.abc import Container
from pathlib import Path

from inferpulse.companion.store.history import database
from inferpulse.companion.store.history.database import (
    DamagedFile,
    as_json,
    connect,
    each_of,
    insert,
)
from inferpulse.companion.store.history.folder import HistoryFolder
from inferpulse.companion.store.history.indexing import MINUTE, USAGE_COLUMNS
from inferpulse.companion.store.history.runs import find_runs
from inferpulse.companion.store.history.usage import BY_KNOWN_COUNTS, Rows, usage_by_minute
from inferpulse.companion.store.saved_files import FormatError

MAX_TOTALS = 100_000
MAX_TENANTS = 2000
_MIN_TOTALS = 128
# So that the totals take about a tenth of the folder.
_FOLDER_BYTES_PER_TOTAL = 1000
_HOUR, _DAY, _FOR_EVER = 60 * MINUTE, 24 * 60 * MINUTE, 2**62
# Tried in order until few enough are left: the time that a total covers, and the age from which.
_MERGES = (
    *((_HOUR, _DAY), (_DAY, 35 * _DAY), (_HOUR, 0), (_DAY, 0)),
    *((30 * _DAY, 0), (_FOR_EVER, 0)),
)
# Long enough for a reader that read a segment just before it went.
_REMEMBERED_FILES = 64


def delete_oldest(folder: HistoryFolder, max_bytes: int, in_use: Container[str | None]) -> None:
    """Call it with the folder locked. Blocks, and raises one of `FILE_ERRORS`."""
    found = {path: path.stat() for path in folder.files("*.sqlite")}
    total = sum(status.st_size for status in found.values())
    for path in sorted(found, key=lambda path: found[path].st_mtime_ns):
        if total <= max_bytes:
            return
        if path == folder.totals or path.name in in_use:
            continue
        try:
            with connect(path) as db:
                usage = usage_by_minute(db)
        except DamagedFile:
            raise
        except (FormatError, PermissionError):
            pass  # a later release's, or another user's, is not ours to delete or to count
        else:
            _keep_usage(folder, path, usage, max_bytes)
            path.unlink()
        total -= found[path].st_size


def _keep_usage(folder: HistoryFolder, segment: Path, usage: Rows, max_bytes: int) -> None:
    if not folder.totals.exists():
        database.create(folder.totals, small=True)
    with connect(folder.totals, write=True) as db:
        if db.execute("SELECT 1 FROM totals_from WHERE file = ?", (segment.name,)).fetchone():
            return  # by a process that died before it could delete the segment
        added = db.execute("INSERT INTO totals_from VALUES (?)", (segment.name,)).lastrowid or 0
        db.execute("DELETE FROM totals_from WHERE rowid <= ?", (added - _REMEMBERED_FILES,))
        insert(db, "totals", usage)
        limit = min(max(max_bytes // _FOLDER_BYTES_PER_TOTAL, _MIN_TOTALS), MAX_TOTALS)
        if _count(db) > limit:
            _shrink(db, limit * 3 // 4, [found.run.node_id for found in find_runs(folder)])


def _shrink(db: sqlite3.Connection, limit: int, running: list[str]) -> None:
    """Gives up time first, then which run of which node, and only then the smallest tenants."""
    newest = db.execute("SELECT max(last_at) FROM totals").fetchone()[0]
    for length, age in _MERGES:
        _merge(db, length, newest - age)
        if _count(db) <= limit:
            return
    # A running server has its own totals in memory, and must be able to leave these out.
    sql = f"UPDATE totals SET node = NULL, node_id = NULL WHERE node_id NOT IN {each_of('running')}"
    db.execute(sql, {"running": as_json(running)})
    db.execute(
        f"""UPDATE totals SET tenant = 'other' WHERE tenant NOT IN (
        SELECT tenant FROM totals GROUP BY 1 ORDER BY sum(requests) DESC LIMIT {MAX_TENANTS})"""
    )
    _merge(db, _FOR_EVER, newest)


def _merge(db: sqlite3.Connection, length: int, until: int) -> None:
    last_row = db.execute("SELECT max(rowid) FROM totals").fetchone()[0]
    sums = ", ".join(f"sum({name})" for name in ("requests", *USAGE_COLUMNS))
    db.execute(
        f"""INSERT INTO totals SELECT node, node_id, tenant, min(first_at), max(last_at), {sums}
        FROM totals WHERE last_at <= ?
        GROUP BY node, node_id, tenant, first_at / ?, {BY_KNOWN_COUNTS}""",
        (until, length),
    )
    db.execute("DELETE FROM totals WHERE rowid <= ? AND last_at <= ?", (last_row, until))


def _count(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT count(*) FROM totals").fetchone()[0])
