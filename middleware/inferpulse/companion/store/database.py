"""The tables that every query runs on, and how a file of them is opened. All of it blocks.

History's files have these tables. Requests in flight, journals and incidents are loaded into
temporary ones.

Python gives up the interpreter's lock for each row that SQLite reads or writes. On a companion
thread, beside a busy event loop, getting it back takes 5 ms. So many rows travel in one statement.
"""

import itertools
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from types import GenericAlias
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

import msgspec

from inferpulse.common.state_dir import staged_file
from inferpulse.companion.store.saved_files import FormatError

T = TypeVar("T")

VERSION = 2
_APPLICATION_ID = int.from_bytes(b"ipls")
_BUSY_TIMEOUT_S = 2.0
# On a sound file our statements get none of these. The last three come of a garbled schema or row.
_DAMAGE_CODES = (
    *(sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB),
    *(sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_MISMATCH),
)

_USAGE = """(label INT, period INT, first_at INT, last_at INT,
    requests INT, input_tokens INT, output_tokens INT, cached_tokens INT, gpu_time INT, energy INT,
    uncounted INT, PRIMARY KEY (label, period)) WITHOUT ROWID"""
# Times are in microseconds, and energy in microjoules. Statements name the columns that they use,
# so a release may add one that can be null, or a table, without changing the format.
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};

-- One row. `turn` orders the files by their last write, with no clock. `max_bytes` is the limit
-- that `writer`, a node's name, wrote it under. `counted_bytes` replaces its size for that limit.
CREATE TABLE file (turn INT, writer TEXT, max_bytes INT, counted_bytes INT, last_summed INT);
INSERT INTO file VALUES (0, NULL, NULL, NULL, 0);

-- A node from its start to its stop.
CREATE TABLE runs (run INTEGER PRIMARY KEY, node TEXT, node_id TEXT);
-- What many requests have in common. The last two are the names that their usage goes under.
CREATE TABLE labels (label INTEGER PRIMARY KEY, run INT, outcome TEXT, tenant TEXT, model TEXT,
    usage_tenant TEXT, usage_model TEXT);
CREATE INDEX labels_by_tenant ON labels (tenant, usage_tenant, model);

-- `delay_count` is null if it is not known what it lost. `detail` has the rest of its timeline.
CREATE TABLE requests (number INTEGER PRIMARY KEY, label INT, received_at INT, seq INT,
    duration INT, ttft INT, token_time INT, reason TEXT, met_targets INT, miss_cause TEXT,
    input_tokens INT, output_tokens INT, cached_tokens INT, gpu_time INT, energy INT,
    uncounted INT, delay_count INT, id TEXT, client_id TEXT, response_id TEXT, session TEXT,
    detail BLOB);
CREATE INDEX requests_by_time ON requests (received_at, duration);
CREATE INDEX requests_by_label ON requests (label, received_at, duration);
CREATE INDEX requests_by_duration ON requests (duration, received_at, label);
CREATE INDEX requests_by_id ON requests (id);
CREATE INDEX requests_by_client_id ON requests (client_id) WHERE client_id NOT NULL;
CREATE INDEX requests_by_response_id ON requests (response_id) WHERE response_id NOT NULL;
CREATE INDEX requests_by_session ON requests (session, received_at) WHERE session NOT NULL;
CREATE TABLE delays (number INT, place INT, cause TEXT, lost INT, start INT, culprit TEXT,
    culprit_tenant TEXT, PRIMARY KEY (number, place)) WITHOUT ROWID;
-- For a request whose use of the prefix cache is known. `gains` is a JSON list of the further
-- tokens that each size on the curve would hit. It leaves out its last zeros, or ends in a null
-- from where that is not known.
CREATE TABLE cache (number INTEGER PRIMARY KEY, reused INT, new INT, evicted INT, changed INT,
    other INT, new_time INT, evicted_time INT, changed_time INT, other_time INT, changed_at TEXT,
    other_reason TEXT, evicted_by TEXT, evicted_ago INT, capacity INT, gains TEXT);
-- Whole rows, which go into `requests` if their process dies.
CREATE TABLE in_flight (id TEXT, row BLOB);
CREATE TABLE events (run INT, time INT, event TEXT);

-- What the rows up to `file.last_summed` add up to: for all, and for each tenant that has many.
CREATE TABLE summaries (tenant TEXT, run INT, first_row INT, last_row INT, first_at INT,
    last_at INT, summary BLOB);
-- What all the rows of each run added up to when the file was full, with `last_row` rows.
CREATE TABLE whole_runs (run INT, last_row INT, summary BLOB);
-- The usage of this file's rows, for each quarter of an hour.
CREATE TABLE usage {_USAGE};
-- Usage that has no rows, for periods of any length, and the files that it was taken from.
CREATE TABLE totals {_USAGE};
CREATE TABLE totals_from (file TEXT);
"""


class DamagedFile(FormatError):
    def __init__(self, path: Path, why: object) -> None:
        super().__init__(f"{path} is damaged: {why}")
        self.path = path


class BadValue(ValueError):
    """SQLite checks a file's structure, but not what a row holds."""


# What using a history file can raise, other than for a fault of ours.
FILE_ERRORS = (OSError, sqlite3.Error, FormatError)


def create(path: Path, expected_bytes: int) -> None:
    """It appears whole or not at all. A small one has small pages, so that little is wasted."""
    page_size = 512 if expected_bytes < 2**17 else 1024 if expected_bytes < 2**20 else 4096
    with staged_file(path.parent, b"") as staged:
        with closing(sqlite3.connect(staged, isolation_level=None)) as db:
            db.execute("SELECT json_array()")  # a SQLite without it gets no file to call damaged
            settings = f"PRAGMA page_size = {page_size}; PRAGMA journal_mode = OFF;"
            db.executescript(f"{settings} BEGIN; {_SCHEMA} COMMIT;")
        staged.rename(path)


def temporary(*, may_be_large: bool = False) -> sqlite3.Connection:
    """Empty tables. Large ones spill into a file with no name, which goes with the connection."""
    place = "" if may_be_large else ":memory:"
    db = sqlite3.connect(place, isolation_level=None, check_same_thread=False)
    storage = "FILE" if may_be_large else "MEMORY"
    db.executescript(f"PRAGMA journal_mode = OFF; PRAGMA temp_store = {storage}; BEGIN; {_SCHEMA}")
    return db


@contextmanager
def connect(path: Path, *, write: bool = False) -> Iterator[sqlite3.Connection]:
    """The block is one transaction, on a file of this format or an earlier one. Raises one of
    `FILE_ERRORS`.

    The journal is SQLite's default, since its write-ahead log does not work over a network. A
    reader asks for write access too, so that SQLite can undo what a killed writer left half done.
    No connection is kept: a forked child must not inherit one, and a deleted file must be noticed.
    """
    uri = f"{path.absolute().as_uri()}?mode=rw"
    try:
        db = sqlite3.connect(uri, _BUSY_TIMEOUT_S, isolation_level=None, uri=True)
    except sqlite3.OperationalError:
        # For the cause. Opening and closing the file would drop this process's locks on it.
        if path.stat() and not os.access(path, os.R_OK):
            raise PermissionError(f"{path} may not be read") from None
        raise
    with closing(db), blaming(path):
        db.execute("PRAGMA temp_store = MEMORY")
        db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
            raise DamagedFile(path, "it is not a history file")
        if not 1 <= (version := version_of(db)) <= VERSION:
            raise FormatError(f"{path} has format {version}; this release reads up to {VERSION}")
        yield db
        if write:
            db.execute("COMMIT")


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Names that file in the errors that are its fault."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in _DAMAGE_CODES:
            raise DamagedFile(path, error) from None
        if code == sqlite3.SQLITE_READONLY:
            raise PermissionError(f"{path} is read-only") from None
        raise
    except (BadValue, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedFile(path, error) from None


def version_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def check_whole(db: sqlite3.Connection) -> None:
    """Reads every page."""
    if (verdict := db.execute("PRAGMA main.quick_check(1)").fetchone()[0]) != "ok":
        raise BadValue(" ".join(verdict.split()))


def select(
    db: sqlite3.Connection, row: type[T], sql: str, parameters: Mapping[str, Any] | None = None
) -> list[T]:
    """`row` is a tuple type, plain or named. A tuple or a struct in it is read from a column of
    JSON. A value of another type is damage."""
    decoder, names, values = _decoder(cast(Any, row))
    as_array = f"SELECT CAST(json_group_array(json_array({values})) AS BLOB) FROM found"
    found = db.execute(f"WITH found({names}) AS ({sql}) {as_array}", parameters or {})
    rows: list[T] = decoder.decode(found.fetchone()[0])
    return rows


def number(db: sqlite3.Connection, sql: str, parameters: Mapping[str, Any] | None = None) -> int:
    """The one value that `sql` gives, or 0 for null."""
    return select(db, tuple[int], f"SELECT ifnull(({sql}), 0)", parameters)[0][0]


def insert(
    db: sqlite3.Connection, into: str, rows: Iterable[Sequence[Any]], then: str = ""
) -> None:
    rest = iter(rows)
    for first in rest:
        most = min(db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER) // len(first), 500)
        values = [*first, *itertools.chain.from_iterable(itertools.islice(rest, most - 1))]
        marks = [f"({','.join('?' * len(first))})"] * (len(values) // len(first))
        db.execute(f"INSERT INTO {into} VALUES {','.join(marks)} {then}", values)


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def each_of(parameter: str) -> str:
    """SQL to follow `IN`, for a parameter that holds a JSON list."""
    return f"(SELECT value FROM json_each(:{parameter}))"


def to_micro(value: float | None) -> int | None:
    return None if value is None else round(min(value, 1e12) * 1e6)


def from_micro(value: int | None) -> float | None:
    return None if value is None else value / 1e6


@cache
def _decoder(row: Any) -> tuple[msgspec.json.Decoder[Any], str, str]:
    def value_of(name: str, hint: Any) -> str:
        kind = get_origin(hint) or hint
        is_json = isinstance(kind, type) and issubclass(kind, tuple | msgspec.Struct)
        return f"json({name})" if is_json else name

    hints = get_args(row) or get_type_hints(row).values()
    names = [f"c{n}" for n in range(len(hints))]
    decoder = msgspec.json.Decoder(GenericAlias(list, row))
    return decoder, ", ".join(names), ", ".join(map(value_of, names, hints))
