"""Adds rows to one segment. It blocks."""

import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import astuple

from inferpulse.companion.store.history.database import as_json, connect, each_of, insert
from inferpulse.companion.store.history.indexing import MAX_UNINDEXED_ROWS, update_indexes
from inferpulse.companion.store.history.rows import NODE_COLUMN, TEXT_COLUMNS, Row, to_micro
from inferpulse.companion.store.history.runs import Run
from inferpulse.schema.event import Event

# About what a row takes, with its indexes.
ROW_BYTES = 400
# Clients can invent texts, such as a model's name. One that was forgotten is stored again.
_MAX_REMEMBERED_TEXTS = 4096


class Segment:
    """The connection lasts for one commit, so that a forked child never inherits one, and so
    that a file which was deleted or damaged is noticed."""

    def __init__(self, path: Path, run: Run) -> None:
        self.path = path
        self._texts: dict[str | None, int | None] = {None: None}
        # What the table of that name holds.
        self._in_flight: dict[str, Row] = {}
        with connect(path, write=True) as db:
            db.execute("DELETE FROM in_flight")
            added = db.execute("INSERT INTO nodes VALUES (NULL, ?, ?)", (run.node, run.node_id))
            self._node = added.lastrowid
            self._last_text = db.execute("SELECT max(number) FROM texts").fetchone()[0] or 0
        self.size = path.stat().st_size

    @property
    def size_of_ended(self) -> int:
        return self.size - len(self._in_flight) * ROW_BYTES

    def write(
        self,
        ended: Sequence[Row],
        in_flight: Mapping[str, Row],
        events: Sequence[Event] = (),
        totals: Sequence[Sequence[Any]] = (),
        *,
        is_last: bool = False,
    ) -> None:
        """All of it or none. `in_flight` replaces what the file had."""
        stale = [key for key, row in self._in_flight.items() if in_flight.get(key) is not row]
        fresh = [row for key, row in in_flight.items() if self._in_flight.get(key) is not row]
        if not (ended or stale or fresh or events or totals or is_last):
            return
        if len(self._texts) > _MAX_REMEMBERED_TEXTS:
            self._texts = {None: None}
        try:
            with connect(self.path, write=True) as db:
                if stale:
                    sql = f"DELETE FROM in_flight WHERE id IN {each_of('ids')}"
                    db.execute(sql, {"ids": as_json(stale)})
                self._insert_rows(db, "requests", ended)
                self._insert_rows(db, "in_flight", fresh)
                insert(db, "events", [(self._node, to_micro(e.time), as_json(e)) for e in events])
                insert(db, "totals", totals)
                update_indexes(db, at_least=1 if is_last else MAX_UNINDEXED_ROWS)
        except BaseException:
            self._texts = {None: None}  # the newest were not stored
            raise
        self._in_flight = dict(in_flight)

    def measure(self) -> None:
        self.size = self.path.stat().st_size

    def _insert_rows(self, db: sqlite3.Connection, table: str, rows: Sequence[Row]) -> None:
        texts, new_texts = self._texts, []

        def as_stored(row: Row) -> list[Any]:
            values = list(astuple(row))
            for text in values[TEXT_COLUMNS]:
                if text not in texts:
                    texts[text] = self._last_text = self._last_text + 1
                    new_texts.append((self._last_text, text))
            values[NODE_COLUMN] = self._node
            values[TEXT_COLUMNS] = map(texts.__getitem__, values[TEXT_COLUMNS])
            return values

        insert(db, table, map(as_stored, rows))
        insert(db, "texts", new_texts)
