"""What waits to be written, within a fixed size however long the disk fails."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from inferpulse.events.event import Event
from inferpulse.events.identity import NodeIdentity
from inferpulse.events.pacing import Pacer
from inferpulse.requests.counts import is_uncounted
from inferpulse.requests.record import Record
from inferpulse.requests.store import RequestStore
from inferpulse.steps.attribution import Attribution
from inferpulse.storage.history.indexing import USAGE_COLUMNS
from inferpulse.storage.history.rows import UNFINISHED, Row, brief_row, operation_of, row_from
from inferpulse.storage.history.usage import add_amounts

MAX_ROWS = 8192
MAX_EVENTS = 256
# Of the requests in flight, so many get a whole new row at each write. Most end before their turn.
REFRESHED_AT_ONCE = 8
_RECORDS_AT_ONCE = 16


class Backlog:
    """For the recorder's thread. The writer takes what it has written out of the lists."""

    def __init__(
        self, node: NodeIdentity, store: RequestStore, attribution: Attribution, pacer: Pacer
    ) -> None:
        self.ended: list[Row] = []
        # By id, the least recently made first.
        self.in_flight: dict[str, Row] = {}
        self.events: list[Event] = []
        # The usage of the rows that were dropped, as rows for the table of totals.
        self.totals: list[Sequence[Any]] = []
        self._node = node
        self._store = store
        self._attribution = attribution
        self._pacer = pacer

    def add_ended(self, records: Sequence[Record]) -> int:
        """Returns the number of older rows that had to be dropped."""
        for row in self._rows_of(records):
            self.ended.append(row)
            self.in_flight.pop(row.id, None)
        dropped, self.ended = self.ended[:-MAX_ROWS], self.ended[-MAX_ROWS:]
        if dropped:
            self._keep_usage(dropped)
        return len(dropped)

    def add_events(self, events: list[Event]) -> None:
        self.events = [*self.events, *events][-MAX_EVENTS:]

    def update_in_flight(self, in_flight: Sequence[Record], just_ended: Sequence[Record]) -> None:
        """One that has just ended keeps its row until `add_ended` replaces it."""
        running = {record.id: record for record in in_flight}
        wanted = {*running, *(record.id for record in just_ended)}
        self.in_flight = rows = {key: row for key, row in self.in_flight.items() if key in wanted}
        for record in self._pacer.each(one for one in in_flight if one.id not in rows):
            name = self._attribution.usage.name_of(record)
            if (row := self._store.read_in_flight(record, brief_row, name)) is not None:
                rows[record.id] = row
        stalest = itertools.islice((key for key in rows if key in running), REFRESHED_AT_ONCE)
        for row in self._rows_of([running[key] for key in stalest]):
            if row.outcome == UNFINISHED:
                rows.pop(row.id, None)
                rows[row.id] = row

    def _rows_of(self, records: Sequence[Record]) -> Iterator[Row]:
        return self._pacer.each(map(self._row_of, self._with_costs(records)))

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

    def _keep_usage(self, rows: list[Row]) -> None:
        totals = {_key_of(total[2], *total[6:8]): total[3:] for total in self.totals}
        for row in rows:
            if row.usage_tenant is None:
                continue
            if not is_uncounted(operation_of(row), row.input_tokens, row.output_tokens):
                row.output_tokens = row.output_tokens or 0
            key = _key_of(row.usage_tenant, row.input_tokens, row.output_tokens)
            at, amounts = row.received_at, [1, *(getattr(row, n) for n in USAGE_COLUMNS)]
            first, last, *before = totals.get(key) or (at, at, *[None] * len(amounts))
            totals[key] = min(first, at), max(last, at), *add_amounts(before, amounts)
        node = self._node.name, self._node.id
        self.totals = [(*node, key[0], *total) for key, total in totals.items()]


def _key_of(tenant: str, input_tokens: int | None, output_tokens: int | None) -> tuple[Any, ...]:
    """As `BY_KNOWN_COUNTS`."""
    return tenant, input_tokens is None, output_tokens is None
