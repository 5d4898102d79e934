"""A history file's schema, and how one is opened and queried. All of it blocks.

Python gives up the interpreter's lock for each row that SQLite reads or writes, and beside a busy
event loop it takes 5 ms to get it back. So many rows always travel in one statement.
"""

import itertools
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from types import GenericAlias
from typing import Any, NamedTuple

import msgspec

from inferpulse.common.state_dir import staged_file
from inferpulse.companion.store.saved_files import FormatError

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"ipls")
_BUSY_TIMEOUT_S = 2.0
# On a sound file our statements get none of these. The last three come of a garbled schema or row.
_DAMAGE_CODES = (
    *(sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB),
    *(sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_MISMATCH),
)

# Times are in microseconds, and energy in microjoules. The columns from `outcome` to `layout`
# hold the number of a row of `texts`.
_REQUEST = """(
    received_at INT, duration INT, ttft INT, token_time INT, met_targets INT,
    input_tokens INT, output_tokens INT, cached_tokens INT, gpu_time INT, energy INT,
    delayed_others INT, node INT, outcome INT, reason INT, tenant INT, usage_tenant INT, model INT,
    miss_cause INT, advice INT, layout INT,
    id TEXT, client_id TEXT, response_id TEXT, delays BLOB, numbers BLOB)"""
_USAGE = """first_at INT, last_at INT, requests INT,
    input_tokens INT, output_tokens INT, cached_tokens INT, gpu_time INT, energy INT"""
# True of a row whose tokens are not known, and of a total of such rows: no total mixes the two.
LACKS_A_COUNT = "(input_tokens IS NULL OR output_tokens IS NULL)"
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE nodes (number INTEGER PRIMARY KEY, name TEXT, id TEXT);
CREATE TABLE texts (number INTEGER PRIMARY KEY, text TEXT);
CREATE TABLE requests {_REQUEST};
CREATE INDEX requests_by_time ON requests (received_at);
CREATE INDEX requests_lacking_a_count ON requests (received_at) WHERE {LACKS_A_COUNT};
CREATE TABLE in_flight {_REQUEST};
CREATE TABLE events (node INT, time INT, event TEXT);
CREATE TABLE id_hashes (hash_and_row INTEGER PRIMARY KEY);
CREATE TABLE usage_by_minute (node INT, usage_tenant INT, {_USAGE});
CREATE TABLE indexed (last_row INT);
INSERT INTO indexed VALUES (0);
CREATE TABLE totals (node TEXT, node_id TEXT, tenant TEXT, {_USAGE});
CREATE TABLE totals_from (file TEXT);
"""

Parameters = Mapping[str, Any]


class Column(NamedTuple):
    sql: str
    type: Any


class DamagedFile(FormatError):
    def __init__(self, path: Path, why: object) -> None:
        super().__init__(f"{path} is damaged: {why}")
        self.path = path


# What using a history file can raise, other than for a fault of ours.
FILE_ERRORS = (OSError, sqlite3.Error, FormatError)
# SQLite checks a file's structure, but not what a row holds.
UNREADABLE_VALUE = (msgspec.DecodeError, UnicodeDecodeError)


def create(path: Path, *, small: bool) -> None:
    """It appears whole or not at all. A `small` one has small pages, so that little is wasted."""
    with staged_file(path.parent, b"") as staged:
        with closing(sqlite3.connect(staged, isolation_level=None)) as db:
            settings = f"PRAGMA page_size = {1024 if small else 4096}; PRAGMA journal_mode = OFF;"
            db.execute("SELECT json_array()")  # a SQLite without it gets no file to call damaged
            db.executescript(f"{settings} BEGIN; {_SCHEMA} COMMIT;")
        staged.rename(path)


@contextmanager
def connect(path: Path, *, write: bool = False) -> Iterator[sqlite3.Connection]:
    """The block is one transaction. Raises one of `FILE_ERRORS`.

    The journal is SQLite's default, since its write-ahead log does not work over a network. A
    reader asks for write access too, so that SQLite can undo what a killed writer left half done.
    """
    uri = f"{path.absolute().as_uri()}?mode=rw"
    try:
        db = sqlite3.connect(uri, _BUSY_TIMEOUT_S, isolation_level=None, uri=True)
    except sqlite3.OperationalError:
        # For the cause. Opening and closing the file would drop this process's locks on it.
        if path.stat() and not os.access(path, os.R_OK):
            raise PermissionError(f"{path} may not be read") from None
        raise
    try:
        with closing(db):
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            _check_format(db, path)
            yield db
            if write:
                db.execute("COMMIT")
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in _DAMAGE_CODES:
            raise DamagedFile(path, error) from None
        if code == sqlite3.SQLITE_READONLY:
            raise PermissionError(f"{path} is read-only") from None
        raise
    except UNREADABLE_VALUE as error:
        raise DamagedFile(path, error) from None


def check_whole(path: Path) -> None:
    """Reads every page, and sees that it can be written."""
    with connect(path, write=True) as db:
        db.execute("DELETE FROM in_flight WHERE 0")
        if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise DamagedFile(path, " ".join(verdict.split()))


def select(
    db: sqlite3.Connection, columns: Sequence[Column], rest: str, parameters: Parameters
) -> list[tuple[Any, ...]]:
    """The rows of `SELECT columns rest`. A value of another type is damage."""
    named = ", ".join(f"{column.sql} AS c{number}" for number, column in enumerate(columns))
    names = ", ".join(f"c{number}" for number in range(len(columns)))
    sql = f"SELECT CAST(json_group_array(json_array({names})) AS BLOB) FROM (SELECT {named} {rest})"
    decoder = _decoder(tuple(column.type for column in columns))
    rows: list[tuple[Any, ...]] = decoder.decode(db.execute(sql, parameters).fetchone()[0])
    return rows


def ints(*expressions: str, optional: bool = False) -> list[Column]:
    return [Column(sql, int | None if optional else int) for sql in expressions]


def strings(*expressions: str, optional: bool = False) -> list[Column]:
    return [Column(sql, str | None if optional else str) for sql in expressions]


def insert(db: sqlite3.Connection, table: str, rows: Iterable[Sequence[Any]]) -> None:
    rest = iter(rows)
    for first in rest:
        most = min(db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // len(first), 500)
        values = [*first, *itertools.chain.from_iterable(itertools.islice(rest, most - 1))]
        marks = [f"({','.join('?' * len(first))})"] * (len(values) // len(first))
        db.execute(f"INSERT INTO {table} VALUES {','.join(marks)}", values)


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def text_of(column: str) -> str:
    """SQL for the text that a column stands for."""
    return f"(SELECT text FROM texts WHERE number = {column})"


def each_of(parameter: str) -> str:
    """SQL to follow `IN`, for a parameter that holds a JSON list."""
    return f"(SELECT value FROM json_each(:{parameter}))"


@cache
def _decoder(types: tuple[Any, ...]) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(GenericAlias(list, GenericAlias(tuple, types)))


def _check_format(db: sqlite3.Connection, path: Path) -> None:
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise DamagedFile(path, "it is not a history file")
    if (version := db.execute("PRAGMA user_version").fetchone()[0]) != VERSION:
        raise FormatError(f"{path} has format {version}; this release reads {VERSION}")
