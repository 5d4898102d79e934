"""What waits to be written, within a fixed size however long the disk fails."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from inferpulse.companion.analysis.requests.counts import is_uncounted
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.requests.store import RequestStore
from inferpulse.companion.analysis.steps.attribution import Attribution
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.history.indexing import USAGE_COLUMNS
from inferpulse.companion.store.history.rows import (
    UNFINISHED,
    Row,
    brief_row,
    operation_of,
    row_from,
)
from inferpulse.companion.store.history.usage import add_amounts
from inferpulse.schema.event import Event

MAX_ROWS = 8192
MAX_EVENTS = 256
# Of the requests in flight, so many get a whole new row at each write. Most end before their turn.
REFRESHED_AT_ONCE = 8
_RECORDS_AT_ONCE = 16


class Backlog:
    """For one thread at a time. The writer takes what it has written out of the lists."""

    def __init__(self, node: NodeIdentity, store: RequestStore, attribution: Attribution) -> None:
        self.ended: list[Row] = []
        # By id, the least recently made first.
        self.in_flight: dict[str, Row] = {}
        self.events: list[Event] = []
        # The usage of the rows that were dropped, as rows for the table of totals.
        self.totals: list[Sequence[Any]] = []
        self._node = node
        self._store = store
        self._attribution = attribution

    def add_ended(self, records: Sequence[Record]) -> int:
        """Returns the number of older rows that had to be dropped."""
        for row in self._rows_of(records):
            self.ended.append(row)
            self.in_flight.pop(row.id, None)
        dropped, self.ended = self.ended[:-MAX_ROWS], self.ended[-MAX_ROWS:]
        if dropped:
            self._keep_usage(dropped)
        return len(dropped)

    def add_usage_only(self, records: Sequence[Record]) -> None:
        self._keep_usage(self._rows_of(records))

    def take_totals(self, other: "Backlog") -> None:
        if other.totals:
            self._add_totals(total[2:] for total in other.totals)
            other.totals = []

    def add_events(self, events: list[Event]) -> None:
        self.events = [*self.events, *events][-MAX_EVENTS:]

    def update_in_flight(self, in_flight: Sequence[Record], just_ended: Sequence[Record]) -> None:
        """One that has just ended keeps its row until `add_ended` replaces it."""
        running = {record.id: record for record in in_flight}
        wanted = {*running, *(record.id for record in just_ended)}
        self.in_flight = rows = {key: row for key, row in self.in_flight.items() if key in wanted}
        for record in (one for one in in_flight if one.id not in rows):
            name = self._attribution.usage.name_of(record)
            if (row := self._store.read_in_flight(record, brief_row, name)) is not None:
                rows[record.id] = row
        stalest = itertools.islice((key for key in rows if key in running), REFRESHED_AT_ONCE)
        for row in self._rows_of([running[key] for key in stalest]):
            if row.outcome == UNFINISHED:
                rows.pop(row.id, None)
                rows[row.id] = row

    def _rows_of(self, records: Sequence[Record]) -> Iterator[Row]:
        return map(self._row_of, self._with_costs(records))

    def _with_costs(self, records: Sequence[Record]) -> Iterator[Record]:
        for start in range(0, len(records), _RECORDS_AT_ONCE):
            some = records[start : start + _RECORDS_AT_ONCE]
            self._attribution.update_costs_so_far(some)
            yield from some

    def _row_of(self, record: Record) -> Row:
        timeline, log = self._store.timeline(record, with_events=False), record.events
        row = row_from(
            timeline, self._attribution.usage.name_of(record), len(log.kept) + log.omitted
        )
        if row.outcome == UNFINISHED:  # it adds to usage if the process ends now
            row.input_tokens = record.counts.input
        return row

    def _keep_usage(self, rows: Iterable[Row]) -> None:
        self._add_totals(_total_of(row) for row in rows if row.usage_tenant is not None)

    def _add_totals(self, added: Iterable[Sequence[Any]]) -> None:
        """Each is a tenant, its first and last time, and its amounts."""
        totals: dict[tuple[str, bool, bool], Sequence[Any]] = {}
        for tenant, first, last, *amounts in itertools.chain((t[2:] for t in self.totals), added):
            key = tenant, amounts[1] is None, amounts[2] is None  # as `BY_KNOWN_COUNTS`
            if (before := totals.get(key)) is not None:
                first, last = min(first, before[0]), max(last, before[1])
                amounts = list(add_amounts(before[2:], amounts))
            totals[key] = first, last, *amounts
        node = self._node.name, self._node.id
        self.totals = [(*node, key[0], *total) for key, total in totals.items()]


def _total_of(row: Row) -> Sequence[Any]:
    if not is_uncounted(operation_of(row), row.input_tokens, row.output_tokens):
        row.output_tokens = row.output_tokens or 0
    amounts = (getattr(row, name) for name in USAGE_COLUMNS)
    return row.usage_tenant, row.received_at, row.received_at, 1, *amounts
