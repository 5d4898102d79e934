"""Adds rows to one segment. It blocks."""

import sqlite3
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import msgspec

from inferpulse.companion.store import format_1
from inferpulse.companion.store.database import (
    as_json,
    connect,
    each_of,
    insert,
    select,
    version_of,
)
from inferpulse.companion.store.query.summing import save_summaries
from inferpulse.companion.store.rows import EventRow, Row, Total, add_events, add_rows, add_totals
from inferpulse.companion.store.run_notes import Note, add_notes

# About what a row takes, with its indexes.
ROW_BYTES = 500


class Segment:
    """The connection lasts for one commit, so that a forked child never inherits one, and so
    that a file which was deleted or damaged is noticed."""

    def __init__(self, path: Path, full_bytes: int) -> None:
        self.path = path
        self.full_bytes = full_bytes
        self.size = path.stat().st_size
        # The size at which its writer next makes room in the folder.
        self.check_room_at = 0
        # The last that its writer has put in it.
        self.setup: Note | None = None
        # What the table of that name holds.
        self._in_flight: dict[str, Row] = {}
        with connect(path, write=True) as db:
            db.execute("DELETE FROM in_flight")

    @property
    def room(self) -> int:
        """Rows in flight will leave it."""
        return self.full_bytes - self.size + len(self._in_flight) * ROW_BYTES

    def write(
        self,
        ended: Sequence[Row],
        in_flight: Mapping[str, Row],
        events: Sequence[EventRow],
        totals: Collection[Total],
        notes: Sequence[Note],
    ) -> None:
        """All of it or none. `in_flight` replaces what the file had."""
        stale = [key for key, row in self._in_flight.items() if in_flight.get(key) is not row]
        fresh = [item for item in in_flight.items() if self._in_flight.get(item[0]) is not item[1]]
        if not (ended or stale or fresh or events or totals or notes):
            return
        with connect(self.path, write=True) as db:
            if stale:
                sql = f"DELETE FROM in_flight WHERE id IN {each_of('ids')}"
                db.execute(sql, {"ids": as_json(stale)})
            add_rows(db, ended)
            insert(db, "in_flight", ((key, msgspec.msgpack.encode(row)) for key, row in fresh))
            add_events(db, events)
            add_totals(db, totals)
            add_notes(db, notes)
            save_summaries(db, is_last=False)
        self._in_flight = dict(in_flight)

    def measure(self) -> None:
        self.size = self.path.stat().st_size

    def finish(self) -> None:
        with connect(self.path, write=True) as db:
            db.execute("DELETE FROM in_flight")
            save_summaries(db, is_last=True)


def read_in_flight(path: Path) -> list[Row]:
    with connect(path) as db:
        return format_1.rows_in_flight(db) if version_of(db) == 1 else rows_in_flight(db)


def close_in_flight(path: Path, *, keep: bool) -> None:
    """For the segment of a process that has died."""
    with connect(path, write=True) as db:
        if keep and version_of(db) == 1:
            db.execute("INSERT INTO requests SELECT * FROM in_flight")
        elif keep:
            add_rows(db, rows_in_flight(db))
        db.execute("DELETE FROM in_flight")


def rows_in_flight(db: sqlite3.Connection) -> list[Row]:
    found = select(db, tuple[str], "SELECT hex(row) FROM in_flight")
    return [msgspec.msgpack.decode(bytes.fromhex(row), type=Row) for (row,) in found]
