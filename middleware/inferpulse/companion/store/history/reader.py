"""Goes through a folder's files for one query, and says which of their rows it is about."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from inferpulse.companion.analysis.requests.search import NO_LIMIT, Selection
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.history.database import (
    FILE_ERRORS,
    UNREADABLE_VALUE,
    DamagedFile,
    as_json,
    connect,
    each_of,
    ints,
    select,
)
from inferpulse.companion.store.history.folder import HistoryFolder
from inferpulse.companion.store.history.runs import find_runs

T = TypeVar("T")

# A file's time is too coarse to show a write that follows another closely.
_SETTLED_AFTER_S = 5.0


class Extent(NamedTuple):
    rows: int
    # The earliest and the latest time of receipt.
    first_at: int
    last_at: int


class Table(NamedTuple):
    path: Path
    # `requests`, or `in_flight` if the process that wrote the file has died.
    name: str
    extent: Extent


class Filter(NamedTuple):
    sql: str
    parameters: dict[str, Any]

    def also(self, sql: str, **parameters: Any) -> "Filter":
        return Filter(f"{self.sql} AND {sql}", {**self.parameters, **parameters})

    def with_text(self, column: str, *texts: str) -> "Filter":
        numbers = f"SELECT number FROM texts WHERE text IN {each_of(column)}"
        return self.also(f"{column} IN ({numbers})", **{column: as_json(texts)})


EVERY_ROW = Filter("1", {})


class Reader:
    """For one query, on one thread. It blocks. A file that cannot be read is left out, and
    named in `problems`."""

    def __init__(
        self,
        folder: HistoryFolder,
        asking: NodeIdentity | None = None,
        only: Path | None = None,
    ) -> None:
        """A node that asks leaves the other running servers to answer for themselves, and for
        their earlier runs. `only` is one file, in place of the folder's."""
        self.folder = folder
        self.problems: list[str] = []
        self.damaged: list[DamagedFile] = []
        self.totals = None if only else folder.totals
        self.segments = [only] if only else []
        runs = []
        try:
            runs, self.segments = find_runs(folder), self.segments or folder.segments()
        except OSError as error:
            self.problems.append(f"history cannot be read: {error}")
        self._left_by_dead = {found.run.segment for found in runs if not found.is_alive}
        others = [f.run for f in runs if asking and f.is_alive and f.run.node_id != asking.id]
        self._other_ids = {run.node_id for run in others}
        self._other_names = {run.node for run in others if asking and run.node != asking.name}

    def read(self, path: Path, work: Callable[..., T], *arguments: Any) -> T | None:
        """`work` gets the connection, and then the arguments."""

        def connect_and_work() -> T:
            with connect(path) as db:
                return work(db, *arguments)

        return self.guarded(path, connect_and_work)

    def table_names(self, path: Path) -> tuple[str, ...]:
        return ("requests", "in_flight") if path.name in self._left_by_dead else ("requests",)

    def tables(self, times: range = range(-NO_LIMIT, NO_LIMIT)) -> list[Table]:
        """Those that have rows from that time, the newest first."""
        found = (table for table in self._all_tables() if table.extent.rows)
        wanted = (t for t in found if t.extent.last_at >= times.start)
        return sorted(
            (table for table in wanted if table.extent.first_at < times.stop),
            key=lambda table: -table.extent.last_at,
        )

    def oldest_at(self) -> float | None:
        return min((table.extent.first_at / 1e6 for table in self.tables()), default=None)

    def nodes(self, node: str | None, name: str = "name", node_id: str = "id") -> Filter:
        """On the columns that hold a node's name and id."""
        found = EVERY_ROW
        if node is not None:
            found = found.also(f":node IN ({name}, {node_id})", node=node)
        elif self._other_ids:
            found = found.also(
                f"ifnull({node_id}, '') NOT IN {each_of('other_ids')} "
                f"AND ifnull({name}, '') NOT IN {each_of('other_names')}",
                other_ids=as_json(self._other_ids),
                other_names=as_json(self._other_names),
            )
        return found

    def of_nodes(self, node: str | None) -> Filter:
        """On a table whose `node` is a row of `nodes`."""
        if (nodes := self.nodes(node)) is EVERY_ROW:
            return nodes
        return Filter(f"node IN (SELECT number FROM nodes WHERE {nodes.sql})", nodes.parameters)

    def rows(self, selection: Selection, table: Table) -> Filter:
        found, times = self.of_nodes(selection.node), selection.microseconds
        if selection.tenant is not None:
            found = found.with_text("tenant", selection.tenant)
        # A scan is faster than going through the index. Rows added since may not be in range.
        if table.extent.first_at in times and table.extent.last_at in times:
            return found.also("+rowid <= :last_row", last_row=table.extent.rows)
        return within(found, times)

    def _all_tables(self) -> Iterator[Table]:
        for path in self.segments:
            for name in self.table_names(path):
                if (extent := self.guarded(path, _extent, path, name)) is not None:
                    yield Table(path, name, extent)

    def guarded(self, path: Path, work: Callable[..., T], *arguments: Any) -> T | None:
        try:
            try:
                return work(*arguments)
            except UNREADABLE_VALUE as error:
                raise DamagedFile(path, error) from None
        except FileNotFoundError:
            pass  # deleted to make room, since we listed the folder
        except FILE_ERRORS as error:
            why = f"{path} cannot be read: {error}" if isinstance(error, sqlite3.Error) else error
            if str(why) not in self.problems:
                self.problems.append(str(why))
                self.damaged += [error] if isinstance(error, DamagedFile) else []
        return None


def within(found: Filter, times: range, column: str = "received_at") -> Filter:
    return found.also(
        f"{column} >= :since AND {column} < :until", since=times.start, until=times.stop
    )


def _extent(path: Path, table: str) -> Extent:
    status = path.stat()
    is_recent = time.time() - status.st_mtime <= _SETTLED_AFTER_S
    read = _read_extent.__wrapped__ if is_recent else _read_extent
    return read(path, table, (status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=1024)
def _read_extent(path: Path, table: str, version: object) -> Extent:
    parts = ("max(rowid)", "min(received_at)", "max(received_at)")
    columns = ints(*(f"(SELECT ifnull({part}, 0) FROM {table})" for part in parts))
    with connect(path) as db:
        return Extent(*select(db, columns, "", {})[0])
