"""What waits to be written, within a fixed size however long the disk fails."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from inferpulse.companion.analysis.requests.costs import NOTABLE_DELAY_S
from inferpulse.companion.analysis.requests.explanation import opening
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.requests.store import RequestStore
from inferpulse.companion.analysis.requests.timeline import brief_timeline
from inferpulse.companion.analysis.steps.accounts import account_of
from inferpulse.companion.analysis.steps.attribution import Attribution, Used
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.database import as_json, to_micro
from inferpulse.companion.store.rows import (
    QUARTER_HOUR,
    EventRow,
    Label,
    Row,
    Total,
    detail_of,
    row_from,
    run_label,
    total_of,
)
from inferpulse.companion.store.run_notes import Note
from inferpulse.schema.event import Event
from inferpulse.schema.runs import Demand
from inferpulse.schema.tenants import NO_TARGETS
from inferpulse.schema.timeline import UNFINISHED, Delay, Timeline
from inferpulse.schema.usage import add_amounts

# Of served requests, and as many of refused ones.
MAX_ROWS = 8192
MAX_EVENTS = MAX_NOTES = 256
# Of the requests in flight, so many get a whole new row at each write. Most end before their turn.
REFRESHED_AT_ONCE = 8
# A row keeps its largest delays, and more of them if they are notable.
MIN_DELAYS, MAX_DELAYS = 2, 8
_RECORDS_AT_ONCE = 16


class Backlog:
    """For one thread at a time. The writer takes what it has written out of the lists."""

    def __init__(self, node: NodeIdentity, store: RequestStore, attribution: Attribution) -> None:
        self.served: list[Row] = []
        self.refused: list[Row] = []
        # By id, the least recently made first.
        self.in_flight: dict[str, Row] = {}
        self.events: list[EventRow] = []
        self.notes: list[Note] = []
        # Usage that has no rows, as that of the rows that were dropped.
        self.totals: list[Total] = []
        self._node = node
        self._store = store
        self._attribution = attribution

    @property
    def is_empty(self) -> bool:
        rows = self.served or self.refused or self.in_flight
        return not (rows or self.events or self.notes or self.totals)

    def add_ended(self, records: Sequence[Record]) -> int:
        """Returns the number of older rows that had to be dropped."""
        return self.add_rows(self._rows_of(records))

    def add_rows(self, rows: Iterable[Row]) -> int:
        for row in rows:
            (self.refused if was_refused(row) else self.served).append(row)
            self.in_flight.pop(row.columns.id, None)
        if dropped := self.served[:-MAX_ROWS] + self.refused[:-MAX_ROWS]:
            self.served, self.refused = self.served[-MAX_ROWS:], self.refused[-MAX_ROWS:]
            self.add_totals(map(total_of, dropped))
        return len(dropped)

    def add_usage_only(self, records: Sequence[Record]) -> None:
        self.add_totals(map(total_of, self._rows_of(records)))

    def add_totals(self, added: Iterable[Total]) -> None:
        totals: dict[tuple[Label, int], Total] = {}
        for one in itertools.chain(self.totals, added):
            if (before := totals.get(key := (one.label, one.first_at // QUARTER_HOUR))) is None:
                totals[key] = one
            else:
                times = min(one.first_at, before.first_at), max(one.last_at, before.last_at)
                totals[key] = Total(one.label, *times, add_amounts(before.amounts, one.amounts))
        self.totals = list(totals.values())

    def add_events(self, events: list[Event]) -> None:
        label = run_label(self._node.name, self._node.id)
        added = ((label, to_micro(event.time) or 0, as_json(event)) for event in events)
        self.events = [*self.events, *added][-MAX_EVENTS:]

    def add_notes(self, notes: list[Note]) -> None:
        """The oldest notes of steps make room."""
        self.notes += notes
        self.notes[:-MAX_NOTES] = [one for one in self.notes[:-MAX_NOTES] if one.kind == "setup"][
            -1:
        ]

    def update_in_flight(self, in_flight: Sequence[Record], just_ended: Sequence[Record]) -> None:
        """One that has just ended keeps its row until `add_ended` replaces it."""
        running = {record.id: record for record in in_flight}
        wanted = {*running, *(record.id for record in just_ended)}
        self.in_flight = rows = {key: row for key, row in self.in_flight.items() if key in wanted}
        for record, used in zip(in_flight, self._attribution.used_so_far(in_flight), strict=True):
            before = rows.get(record.id)
            if (
                row := self._store.read_in_flight(record, self._brief_row, before, used)
            ) is not None:
                rows[record.id] = row
        stalest = itertools.islice((key for key in rows if key in running), REFRESHED_AT_ONCE)
        for row in self._rows_of([running[key] for key in stalest]):
            if row.label.outcome == UNFINISHED:
                rows.pop(row.columns.id, None)
                rows[row.columns.id] = row

    def _brief_row(
        self,
        record: Record,
        now: float,
        before: Row | None,
        used: Used,
    ) -> Row:
        """What it has used is up to date. Its phases and delays are those of the row before."""
        if before is not None:
            counts, columns = record.counts, before.columns
            is_same = counts[:3] == (
                columns.input_tokens,
                columns.cached_tokens,
                columns.output_tokens,
            )
            if is_same and to_micro(used[0]) == columns.gpu_time:
                return before
        timeline = brief_timeline(record, now)
        timeline.gpu_seconds, timeline.energy_joules = used
        if before is None:
            timeline.explanation, timeline.delays = f"{opening(record, record.duration(now))}.", []
            return self._row(record, timeline)
        row = self._row(record, timeline, before.detail)
        row.delays, row.columns.delay_count = before.delays, before.columns.delay_count
        row.cache = before.cache
        return row

    def _rows_of(self, records: Sequence[Record]) -> Iterator[Row]:
        for start in range(0, len(records), _RECORDS_AT_ONCE):
            some = records[start : start + _RECORDS_AT_ONCE]
            self._attribution.update_costs_so_far(some)
            for record in some:
                yield self._row(record, self._store.timeline(record, with_events=False))

    def _row(self, record: Record, timeline: Timeline, detail: bytes | None = None) -> Row:
        log = record.events
        if timeline.outcome is None:  # the row is what remains of it if the process ends now
            timeline.input_tokens = record.counts.input
            if record.targets != NO_TARGETS:
                timeline.met_targets, timeline.miss_cause = False, "failed"
        names, seq = self._attribution.usage.names_of(record), log.kept[0].seq
        if detail is not None:
            return row_from(timeline, UNFINISHED, names, seq, detail)
        events = len(log.kept) + log.omitted
        return row_for_history(timeline, names, seq, events, _demand_of(record))


def row_for_history(
    one: Timeline,
    usage_names: tuple[str | None, str | None],
    seq: int,
    events: int,
    demand: Demand | None = None,
) -> Row:
    one.delays = _shortened(one.delays or [])
    return row_from(one, UNFINISHED, usage_names, seq, detail_of(one, events, demand).compressed())


def _demand_of(record: Record) -> Demand:
    http, engine, cache, account = record.http, record.engine, record.cache, account_of(record)
    sequences = engine.all_sequences()
    released_at = record.received_at if http.ahead is None else http.admitted_at or math.inf
    handover_s = engine.queued_at - released_at
    return Demand(
        record.counts.prompt_size,
        http.max_tokens,
        http.body_bytes,
        to_micro(handover_s) if 0 <= handover_s < math.inf else None,
        record.targets.first_token_s,
        record.targets.token_time_s,
        cache.lookup if cache else None,
        cache.shared if cache else (),
        account.rank_number if account else 0,
        len(sequences) or 1,
        len({one.prompt for one in sequences}) or 1,
    )


def was_refused(row: Row) -> bool:
    """Or it left before it was let in. Anyone can make any number of these."""
    outcome, columns = row.label.outcome, row.columns
    cost_nothing = columns.input_tokens == 0 and not (columns.gpu_time or row.delays)
    return outcome == "rejected" or (cost_nothing and outcome in ("cancelled", "timed_out"))


def _shortened(delays: list[Delay]) -> list[Delay]:
    """The others become one for each cause, so each cause's total stays. Largest first."""
    notable = sum(one.seconds >= NOTABLE_DELAY_S for one in delays[:MAX_DELAYS])
    if len(delays) <= (count := max(notable, MIN_DELAYS)) + 1:
        return delays
    by_cause = defaultdict(list)
    for one in delays[count:]:
        by_cause[one.cause].append(one)
    return sorted([*delays[:count], *map(_sum_of, by_cause.values())], key=lambda d: -d.seconds)


def _sum_of(delays: list[Delay]) -> Delay:
    causes, seconds, starts, *culprits = zip(*map(msgspec.structs.astuple, delays), strict=True)
    shared = (values[0] if len({*values}) == 1 else None for values in culprits)
    return Delay(causes[0], sum(seconds), min(starts), *shared)
