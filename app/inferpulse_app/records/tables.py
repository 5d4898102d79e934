"""Loads timelines into temporary tables, for the queries that answer from history."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import msgspec

from inferpulse.companion.store import database
from inferpulse.companion.store.query.reader import Reader, Tables
from inferpulse.companion.store.query.selection import Selection
from inferpulse.companion.store.query.summary import SummaryAnswer, summarize
from inferpulse.companion.store.rows import Row, add_rows, add_usage, row_from
from inferpulse.schema.timeline import IN_FLIGHT, NO_OUTCOME, UNFINISHED, Timeline

_ROWS_AT_ONCE = 256
# Of several rows of one request, the first with an outcome stays, or else the last.
_REPEATS = f"""SELECT number FROM (SELECT number, row_number() OVER (PARTITION BY id
    ORDER BY iif(outcome IN ('{IN_FLIGHT}', '{UNFINISHED}', '{NO_OUTCOME}'), -number, -1e18), number
    ) AS place FROM requests CROSS JOIN labels USING (label)
    WHERE id IN (SELECT id FROM requests GROUP BY id HAVING count(*) > 1)) WHERE place > 1"""


def load_tables(path: Path, timelines: Iterable[Timeline], if_open: str = NO_OUTCOME) -> Tables:
    """Memory does not grow with their number. `if_open` stands in for an outcome."""

    def row_of(seq: int, one: Timeline) -> Row:
        outcome, whole = UNFINISHED if one.unfinished else if_open, msgspec.json.encode(one)
        return row_from(one, outcome, (one.tenant, one.model), seq, whole)

    db = database.temporary(may_be_large=True)
    rows = itertools.starmap(row_of, enumerate(timelines))
    while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        add_rows(db, some, with_usage=False)
    db.execute(f"DELETE FROM requests WHERE number IN ({_REPEATS})")
    add_usage(db, 0)
    return Tables(path, db)


def summarize_listed(timelines: Iterable[Timeline]) -> SummaryAnswer:
    return summarize(Reader([load_tables(Path(), timelines, IN_FLIGHT)]), Selection())
