"""The tables that one question goes through, and which of their rows it is about. It blocks."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from inferpulse.companion.store import database, format_1
from inferpulse.companion.store.database import FILE_ERRORS, DamagedFile, as_json, each_of
from inferpulse.companion.store.query.selection import Selection
from inferpulse.companion.store.rows import Row, add_rows, timeline_from
from inferpulse.schema.timeline import Timeline

T = TypeVar("T")
P = ParamSpec("P")


def _stored_timelines(rows: Sequence[Row]) -> list[Timeline]:
    return list(map(timeline_from, rows))


@dataclass(eq=False)
class Tables:
    """A history file, or else temporary tables with what `path` stands for."""

    path: Path
    loaded: sqlite3.Connection | None = None
    # The node's memory. History may have the same requests, and memory's records are better.
    is_memory: bool = False
    timelines: Callable[[Sequence[Row]], list[Timeline]] = _stored_timelines

    @classmethod
    def of_rows(cls, path: Path, rows: Sequence[Row]) -> "Tables":
        add_rows(db := database.temporary(), rows)
        return cls(path, db)

    @contextmanager
    def opened(self) -> Iterator[sqlite3.Connection]:
        if self.loaded is not None:
            with database.blaming(self.path):
                yield self.loaded
            return
        with database.connect(self.path) as db:
            if database.version_of(db) == 1:
                format_1.show_as_current(db)
            yield db


class Filter(NamedTuple):
    sql: str = "1"
    parameters: dict[str, Any] = {}  # noqa: RUF012  (never changed)

    def also(self, sql: str, **parameters: Any) -> "Filter":
        both = sql if self.sql == "1" else f"{self.sql} AND {sql}"
        return Filter(both, {**self.parameters, **parameters})

    def within(self, times: range, column: str = "received_at") -> "Filter":
        sql = f"{column} >= :since AND {column} < :until"
        return self.also(sql, since=times.start, until=times.stop)

    def on_requests(self, column: str = "label") -> "Filter":
        """This filter of labels and runs, for a table that has a `label`."""
        labels = f"SELECT label FROM labels JOIN runs USING (run) WHERE {self.sql}"
        return self if self.sql == "1" else Filter(f"{column} IN ({labels})", self.parameters)


@dataclass
class Reader:
    """For one thread. What cannot be read is left out, and named in `problems`."""

    tables: list[Tables] = field(default_factory=list)
    # The files that keep the usage of deleted files.
    totals: list[Tables] = field(default_factory=list)
    # The files that were damaged, and have been set aside.
    set_aside: list[Path] = field(default_factory=list)
    # Other running servers, which answer for themselves and for their earlier runs.
    other_ids: set[str] = field(default_factory=set)
    other_names: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)
    damaged: list[DamagedFile] = field(default_factory=list)

    def read(
        self,
        tables: Tables,
        work: Callable[Concatenate[sqlite3.Connection, P], T],
        *arguments: P.args,
        **named: P.kwargs,
    ) -> T | None:
        with self.guarding(tables.path), tables.opened() as db:
            return work(db, *arguments, **named)
        return None

    @contextmanager
    def guarding(self, path: Path) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass  # deleted to make room, since we listed the folder
        except FILE_ERRORS as error:
            is_plain = not isinstance(error, sqlite3.Error)
            self.note(str(error) if is_plain else f"{path} cannot be read: {error}")
            if isinstance(error, DamagedFile) and path.suffix == ".sqlite":
                self.damaged.append(error)

    def note(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)

    def note_set_aside(self, lost: Iterable[Path]) -> None:
        for path in lost:
            self.note(f"{path} was damaged, and what it held is missing for as long as it is there")

    def note_missing_rows(self) -> None:
        self.note_set_aside(path for path in self.set_aside if not path.name.startswith("totals."))

    def runs(self, node: str | None, *, of_any_server: bool = False) -> Filter:
        """On the table `runs`."""
        if node is not None:
            return Filter(":node IN (node, node_id)", {"node": node})
        if of_any_server or not self.other_ids:
            return Filter()
        return Filter(
            f"ifnull(node_id, '') NOT IN {each_of('other_ids')} "
            f"AND ifnull(node, '') NOT IN {each_of('other_names')}",
            {"other_ids": as_json(self.other_ids), "other_names": as_json(self.other_names)},
        )

    def labels(
        self, selection: Selection, tenant_column: str = "tenant", *, of_any_server: bool = False
    ) -> Filter:
        """On `labels` joined with `runs`."""
        found = self.runs(selection.node, of_any_server=of_any_server)
        if selection.tenant is None:
            return found
        return found.also(f"{tenant_column} = :tenant", tenant=selection.tenant)
