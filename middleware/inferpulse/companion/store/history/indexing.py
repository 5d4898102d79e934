"""A segment's index of ids, and its usage by the minute.

Both are brought up to date only every few thousand rows, and readers scan the rows after those.
Ids are random, so an index that was kept current would be rewritten whole by every commit.
"""

import sqlite3
import zlib
from collections.abc import Collection, Iterator
from typing import Any

from inferpulse.companion.store.history.database import (
    LACKS_A_COUNT,
    Column,
    as_json,
    each_of,
    ints,
    select,
    strings,
)

MINUTE = 60_000_000
LAST_INDEXED = "(SELECT last_row FROM indexed)"
USAGE_COLUMNS = ("input_tokens", "output_tokens", "cached_tokens", "gpu_time", "energy")
# `counts.is_uncounted`, for a row. Its operation is the second of its layout's first list.
IS_UNCOUNTED = f"""({LACKS_A_COUNT} AND (input_tokens IS NULL OR layout NOT IN (
    SELECT number FROM texts WHERE text GLOB '[[][[]"*","embeddings",*')))"""
MAX_UNINDEXED_ROWS = 4096
_ROWS_AT_ONCE = 1024
# An entry is an id's hash, and below it the row's number.
_ROW_BITS = 24

# The rows that may have one of the ids whose `hashes` are the parameter of that name.
CANDIDATE_ROWS = f"""rowid IN (
    SELECT hash_and_row & {2**_ROW_BITS - 1} FROM json_each(:hashes) CROSS JOIN id_hashes
    WHERE hash_and_row BETWEEN value AND value + {2**_ROW_BITS - 1}
    UNION ALL SELECT rowid FROM requests WHERE rowid > {LAST_INDEXED} AND (
        id IN {each_of("wanted")} OR client_id IN {each_of("wanted")}
        OR response_id IN {each_of("wanted")}))"""


def id_parameters(ids: Collection[str]) -> dict[str, str]:
    """For `CANDIDATE_ROWS`."""
    return {"hashes": as_json([_hash(one) for one in ids]), "wanted": as_json(list(ids))}


def may_have(db: sqlite3.Connection, any_id: str) -> bool:
    """Most files lack an id, and compiling `CANDIDATE_ROWS` costs more than running this."""
    sql = f"""SELECT (SELECT max(rowid) FROM requests) IS NOT {LAST_INDEXED} OR EXISTS (
        SELECT 1 FROM id_hashes WHERE hash_and_row BETWEEN :hash AND :hash + {2**_ROW_BITS - 1})"""
    return bool(db.execute(sql, {"hash": _hash(any_id)}).fetchone()[0])


def update_indexes(db: sqlite3.Connection, *, at_least: int) -> None:
    """If that many rows are not yet indexed."""
    ((done, last),) = select(db, ints(LAST_INDEXED, "ifnull(max(rowid), 0)"), "FROM requests", {})
    if last - done < at_least:
        return
    entries: set[int] = set()
    columns = [*ints("rowid"), *strings("id", "client_id", "response_id", optional=True)]
    for rows in _in_batches(db, columns, done):
        for number, *ids in rows:
            entries.update([_hash(one) | number for one in ids if one is not None])
    db.execute(
        f"INSERT OR IGNORE INTO id_hashes SELECT * FROM {each_of('entries')} ORDER BY 1",
        {"entries": as_json(entries)},
    )
    sums = ", ".join(f"sum({name})" for name in USAGE_COLUMNS)
    db.execute(
        f"""INSERT INTO usage_by_minute
        SELECT node, usage_tenant, min(received_at), max(received_at), count(*), {sums}
        FROM requests WHERE rowid > ? AND usage_tenant NOT NULL
        GROUP BY node, usage_tenant, received_at / {MINUTE}""",
        (done,),
    )
    db.execute("UPDATE indexed SET last_row = ?", (last,))


def _in_batches(
    db: sqlite3.Connection, columns: list[Column], after: int
) -> Iterator[list[tuple[Any, ...]]]:
    rest = f"FROM requests WHERE rowid > :after ORDER BY rowid LIMIT {_ROWS_AT_ONCE}"
    while (rows := select(db, columns, rest, {"after": after})) and rows[-1][0] > after:
        yield rows
        after = rows[-1][0]


def _hash(any_id: str) -> int:
    return zlib.crc32(any_id.encode()) << _ROW_BITS
