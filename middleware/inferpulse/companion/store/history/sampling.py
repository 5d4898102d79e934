"""Reads a fair share of many rows, for what has to be worked out in Python."""

import sqlite3
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from inferpulse.companion.store.history.database import Column, ints, select
from inferpulse.companion.store.history.reader import Filter, Reader, Table

MAX_SAMPLE = 50_000
_ROWS_AT_ONCE = 500
# Spreads the rows' numbers evenly, whatever rhythm the traffic has.
_SCATTERED = f"(rowid * 2654435761 % {2**32})"


class Sample:
    def __init__(self, population: int) -> None:
        self.is_partial = population > MAX_SAMPLE
        self._below = 2**32 * MAX_SAMPLE // max(population, MAX_SAMPLE)

    def read(
        self,
        reader: Reader,
        tables: Iterable[tuple[Table, Filter]],
        columns: Sequence[Column],
        add: Callable[..., None],
    ) -> None:
        """`add` gets each row's values. If it raises one of `FILE_ERRORS`, that is the file's."""
        step = _ROWS_AT_ONCE * 2**32 // self._below
        for table, rows in tables:
            rows = rows.also(f"{_SCATTERED} < {self._below}")
            ends, source = ints("min(rowid)", "max(rowid)"), f"FROM {table.name} WHERE {rows.sql}"
            source += f" GROUP BY rowid / {step}"
            for first, last in reader.read(table.path, select, ends, source, rows.parameters) or ():
                some = rows.also(f"rowid BETWEEN {first} AND {last}")
                found = reader.read(table.path, _select, table, some, columns)
                reader.guarded(table.path, _add_each, found or (), add)


def _select(
    db: sqlite3.Connection, table: Table, rows: Filter, columns: Sequence[Column]
) -> list[tuple[Any, ...]]:
    return select(db, columns, f"FROM {table.name} NOT INDEXED WHERE {rows.sql}", rows.parameters)


def _add_each(rows: Iterable[tuple[Any, ...]], add: Callable[..., None]) -> None:
    for values in rows:
        add(*values)
