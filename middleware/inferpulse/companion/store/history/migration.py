"""Rewrites files of format 1 in today's format. It blocks.

Until then, queries read such a file as it is, only more slowly. The new file is written whole under
a hidden name, and then takes the old one's place in one step, so a kill leaves one or the other.
"""

import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from inferpulse.companion.store import database, format_1
from inferpulse.companion.store.database import (
    FILE_ERRORS,
    BadValue,
    DamagedFile,
    connect,
    insert,
    number,
    select,
)
from inferpulse.companion.store.history.folder import HistoryFolder
from inferpulse.companion.store.history.runs import find_runs
from inferpulse.companion.store.query.summing import save_summaries
from inferpulse.companion.store.rows import (
    add_events,
    add_rows,
    add_totals,
    read_rows,
    read_totals,
    run_label,
)
from inferpulse.companion.store.saved_files import FormatError

RETRY_S = 30.0
_ROWS_AT_ONCE = 1024


class _Stopped(Exception):
    pass


def migrate(
    folder: HistoryFolder, stop: threading.Event, on_damage: Callable[[DamagedFile], None]
) -> None:
    """Until no file is left, or `stop` is set. It works half of the time."""

    def pause(worked_s: float) -> None:
        if stop.wait(worked_s):
            raise _Stopped

    with suppress(_Stopped):
        while True:
            try:
                if _migrate_all(folder, pause):
                    return
            except DamagedFile as damage:
                on_damage(damage)
            except FILE_ERRORS:
                pass  # the writer meets the same disk, and reports it
            pause(RETRY_S)


def migrate_totals(folder: HistoryFolder) -> None:
    """Call it with the folder locked."""
    if _is_old(folder.totals):
        with _rewritten(folder.totals, lambda worked_s: None) as staged:
            staged.rename(folder.totals)


def _migrate_all(folder: HistoryFolder, pause: Callable[[float], None]) -> bool:
    """Returns whether all are done."""
    if not any(map(_is_old, folder.files("*.sqlite"))):
        return True
    with folder.locked("migration.lock"):
        for left in folder.files(".requests-*"):
            left.unlink()
        for path in filter(_is_old, reversed(folder.segments())):
            if _is_in_use(folder, path):
                return False
            with suppress(FileNotFoundError):  # deleted to make room
                version = path.stat().st_mtime_ns
                with _rewritten(path, pause) as staged, folder.locked():
                    if _is_in_use(folder, path) or path.stat().st_mtime_ns != version:
                        return False
                    staged.rename(path)
        with folder.locked():
            if _is_in_use(folder, folder.totals):
                return False
            migrate_totals(folder)
    return True


def _is_old(path: Path) -> bool:
    with suppress(FormatError, FileNotFoundError, PermissionError), connect(path) as db:
        return database.version_of(db) == 1
    return False


def _is_in_use(folder: HistoryFolder, path: Path) -> bool:
    return any(one.writes_format_1 or path.name in one.run.segments for one in find_runs(folder))


@contextmanager
def _rewritten(path: Path, pause: Callable[[float], None]) -> Iterator[Path]:
    staged, size = path.with_name(f".{path.name}.new"), path.stat().st_size
    try:
        Path(f"{staged}-journal").unlink(missing_ok=True)
        database.create(staged, size)
        with connect(staged, write=True) as new, connect(path) as old:
            _copy(old, new, pause)
            # Its rows have grown, and that must not cost any of them their place.
            new.execute("UPDATE file SET counted_bytes = ?", (size,))
        yield staged
    finally:
        staged.unlink(missing_ok=True)


def _copy(old: sqlite3.Connection, new: sqlite3.Connection, pause: Callable[[float], None]) -> None:
    format_1.show_as_current(old)
    for first in range(1, number(old, "SELECT max(rowid) FROM main.requests") + 1, _ROWS_AT_ONCE):
        began = time.monotonic()
        add_rows(new, read_rows(old, range(first, first + _ROWS_AT_ONCE)))
        save_summaries(new, is_last=False)
        pause(time.monotonic() - began)
    if len({number(db, "SELECT count(*) FROM main.requests") for db in (old, new)}) > 1:
        raise BadValue("some rows cannot be read")
    save_summaries(new, is_last=True)
    sql = "SELECT node, node_id, time, event FROM events JOIN runs USING (run)"
    events = select(old, tuple[str | None, str | None, int, str], sql)
    add_events(new, [(run_label(node, node_id), at, text) for node, node_id, at, text in events])
    add_totals(new, read_totals(old, ["totals"]))
    insert(new, "totals_from", select(old, tuple[str], "SELECT file FROM totals_from"))
