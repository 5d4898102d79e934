"""The one owner of requests' state: those in flight, and the recent ones."""

from collections import deque
from collections.abc import Callable, Iterator
from threading import RLock
from typing import Any, TypeVar, TypeVarTuple

from inferpulse.companion.analysis.requests.phases import Phases
from inferpulse.companion.analysis.requests.record import Context, Record
from inferpulse.companion.analysis.requests.timeline import brief_timeline, timeline_of
from inferpulse.companion.analysis.requests.transitions import (
    ending,
    engine,
    http,
    publishing,
    step,
)
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.restorable import Restorable
from inferpulse.schema.codes import OUTCOMES, Outcome, Source
from inferpulse.schema.facts import Ended, Received, Tokens
from inferpulse.schema.payload import Kind
from inferpulse.schema.text import kept_forms
from inferpulse.schema.timeline import Timeline

# Each outcome has its own history, so a flood of refusals cannot push out the failures.
HISTORY: dict[Outcome, int] = {**dict.fromkeys(OUTCOMES, 250), "completed": 1000}

# A batch of hundreds of prompts is a large record, so fewer of those are kept.
MEAN_ENTRIES_PER_RECORD = 64

# A connector goes on sending after the response has ended.
_KINDS_AFTER_OUTCOME = ("runtime_state_export_completed", "runtime_state_export_failed")

Args = TypeVarTuple("Args")
T = TypeVar("T")


class _History(deque[Record]):
    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size
        self._weight = 0

    def keep(self, record: Record) -> Iterator[Record]:
        """Yields those that it pushes out."""
        self.append(record)
        self._weight += _weight(record)
        while len(self) > self._size or (
            self._weight > self._size * MEAN_ENTRIES_PER_RECORD and len(self) > 1
        ):
            self._weight -= _weight(oldest := self.popleft())
            yield oldest


def _weight(record: Record) -> int:
    return len(record.events.kept) + len(record.engine.sequences)


class RequestStore(Restorable):
    """Its readers are safe from any thread. The rest is called under the companion's lock, and
    changes no record that has ended."""

    SAVED = ("_in_flight", "coalesced_updates")

    def __init__(self, bus: Bus, lock: RLock) -> None:
        self.coalesced_updates = 0
        self._bus = bus
        self._lock = lock
        self._in_flight: dict[str, Record] = {}
        self._ended: dict[str, Record] = {}
        self._history = {name: _History(size) for name, size in HISTORY.items()}
        self._on_ending: list[Callable[[Record], None]] = []
        self._on_ended: list[Callable[[Record], None]] = []

    def on_ending(self, callback: Callable[[Record], None]) -> None:
        """For a reader of events that needs the record: it is called before the outcome's event."""
        self._on_ending.append(callback)

    def on_ended(self, callback: Callable[[Record], None]) -> None:
        """It is called under the lock, after the outcome's event, and must not block. A request
        whose worker was lost comes here too, with no outcome."""
        self._on_ended.append(callback)

    def count_coalesced(self, updates: int) -> None:
        self.coalesced_updates += updates

    def open(self, context: Context, fact: Received) -> None:
        phases = Phases(sees_scheduling=context.engine.facts.hooks != "api")
        about = fact.request, fact.path, fact.operation, fact.client_id
        record = Record(context, *about, fact.at, self._bus.unix_offset, fact.trace_parent, phases)
        self._in_flight[record.id] = record
        http.received(record, fact.at, fact.tenant, fact.session)

    def apply(
        self, request_id: str, transition: Callable[..., object], at: float, *values: Any
    ) -> None:
        """Runs one of `transitions`, if that request is in flight."""
        if (record := self._in_flight.get(request_id)) is not None:
            transition(record, at, *values)

    def add_tokens(self, context: Context, fact: Tokens) -> None:
        find = self._in_flight.get
        counts = [(record, index, n) for key, index, n in fact.counts if (record := find(key))]
        step.tokens(context, fact.at, counts)

    def emit(self, request_id: str, at: float, kind: Kind, data: Any, source: Source) -> None:
        """An event that belongs to the request and changes no state."""
        if (record := self._in_flight.get(request_id)) is not None:
            at = min(self._bus.clock.monotonic(), max(at, record.received_at))
            publishing.emit_data(record, at, kind, data, source)
        elif kind.name in _KINDS_AFTER_OUTCOME:
            self._bus.publish_data(kind, data, source, request_id, at)

    def end(self, fact: Ended) -> None:
        if (record := self._in_flight.pop(fact.request, None)) is None:
            return
        try:
            for notify in self._on_ending:
                notify(record)
            ending.end(record, fact)
        finally:
            self._ended[record.id] = record
            for old in self._history[fact.outcome].keep(record):
                del self._ended[old.id]
        for notify in self._on_ended:
            notify(record)

    def lose(self, worker: str, at: float, *, has_all_reports: bool) -> list[Record]:
        """Gives up that worker's requests in flight, and returns them."""
        records = self.in_flight(worker)
        for record in records:
            del self._in_flight[record.id]
            if not has_all_reports:
                engine.reports_lost(record, at)
            ending.lose(record, at)
            for notify in self._on_ended:
                notify(record)
        return records

    def tick(self, worker: str, now: float) -> None:
        for record in self.in_flight(worker):
            if now >= record.progress.due:
                http.time_passed(record, now)

    def in_flight(self, worker: str | None = None) -> list[Record]:
        """Oldest first."""
        with self._lock:
            records = self._in_flight.values()
            return [one for one in records if worker is None or one.context.worker == worker]

    def has_ended(self, record: Record) -> bool:
        """If so, those who asked to be told have been."""
        with self._lock:
            return record.ended_at is not None

    def all(self) -> list[Record]:
        with self._lock:
            return [*self._in_flight.values(), *self._ended.values()]

    def get(self, request_id: str) -> Record | None:
        with self._lock:
            return self._in_flight.get(request_id) or self._ended.get(request_id)

    def find(self, any_id: str) -> Record | None:
        """By our id, else the newest request with that client id or response id."""
        if (ours := self.get(any_id)) is not None:
            return ours
        return max(self.with_id(any_id), key=lambda record: record.received_at, default=None)

    def with_id(self, any_id: str) -> list[Record]:
        forms = kept_forms(any_id)
        return [
            r
            for r in self.all()
            if not forms.isdisjoint((r.id, r.client_id, r.response.response_id))
        ]

    def timeline(self, record: Record, *, with_events: bool = True) -> Timeline:
        with self._lock:
            now = self._bus.clock.monotonic() if record.ended_at is None else record.ended_at
            return timeline_of(record, now, with_events=with_events)

    def brief_timeline(self, record: Record) -> Timeline:
        with self._lock:
            return brief_timeline(record, self._bus.clock.monotonic())

    def read_in_flight(
        self, record: Record, read: Callable[[Record, float, *Args], T], *args: *Args
    ) -> T | None:
        """`None` if it has ended."""
        with self._lock:
            has_ended = record.ended_at is not None
            return None if has_ended else read(record, self._bus.clock.monotonic(), *args)
