"""The one owner of requests' state: those in flight, and the recent ones."""

import itertools
import secrets
from collections import deque
from collections.abc import Callable, Iterable
from threading import RLock
from typing import Any, TypeVar, TypeVarTuple

from inferpulse.events.codes import OUTCOMES, FailReason, Operation, Outcome, Source
from inferpulse.events.payload import Kind
from inferpulse.requests.phases import Phases
from inferpulse.requests.record import Context, Record, Verdict
from inferpulse.requests.timeline import timeline_of
from inferpulse.requests.transitions import ending, engine, http, lifetime, publishing, step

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

    def keep(self, record: Record) -> None:
        self.append(record)
        self._weight += _weight(record)
        while len(self) > self._size or (
            self._weight > self._size * MEAN_ENTRIES_PER_RECORD and len(self) > 1
        ):
            self._weight -= _weight(self.popleft())


def _weight(record: Record) -> int:
    return len(record.events.kept) + len(record.engine.sequences)


class RequestStore:
    """Its methods are safe from any thread. A record changes only in here, under the lock, and
    never after its outcome."""

    def __init__(self, context: Context, lock: RLock) -> None:
        self._context = context
        self._bus = context.bus
        self._lock = lock
        self._in_flight: dict[str, Record] = {}
        self._history = {name: _History(size) for name, size in HISTORY.items()}
        self._on_ending: list[Callable[[Record], None]] = []
        self._on_ended: list[Callable[[Record], None]] = []
        self._on_abandoned: list[Callable[[Record], None]] = []
        # For the requests that have outlasted their exchange: what to call when each ends.
        self._waiters: dict[Record, Callable[[], None]] = {}
        self._numbers = itertools.count(secrets.randbits(32))

    @property
    def coalesced_updates(self) -> int:
        return self._context.coalesced

    def on_ending(self, callback: Callable[[Record], None]) -> None:
        """For a reader of events that needs the record: it is called before the outcome's event."""
        self._on_ending.append(callback)

    def on_ended(self, callback: Callable[[Record], None]) -> None:
        """It is called under the lock, after the outcome's event, and must not block."""
        self._on_ended.append(callback)

    def on_abandoned(self, callback: Callable[[Record], None]) -> None:
        """It is called under the lock once nobody waits for a request's output, which can be
        before its outcome."""
        self._on_abandoned.append(callback)

    def open(
        self,
        path: str,
        operation: Operation,
        client_id: str | None,
        trace_parent: object = None,
        tenant: str | None = None,
    ) -> Record:
        bus, context = self._bus, self._context
        # An odd multiplier scatters the counter without repeats, so ids differ at a glance.
        request_id = f"{next(self._numbers) * 0x9E3779B97F4B & 0xFFFFFFFFFFFF:012x}{bus.instance}"
        now = bus.clock.monotonic()
        phases = Phases(sees_scheduling=context.engine.facts.hooks != "api")
        record = Record(
            context,
            request_id,
            path,
            operation,
            client_id,
            now,
            bus.unix_offset,
            trace_parent,
            phases,
        )
        with self._lock:
            self._in_flight[request_id] = record
            http.received(record, now, tenant)
        return record

    def apply(
        self,
        record: Record,
        transition: Callable[[Record, float, *Args], object],
        *args: *Args,
        at: float | None = None,
    ) -> None:
        """Run one of `transitions`. `at` dates it back."""
        bus = self._bus
        try:
            with self._lock:
                if record.outcome is None:
                    now = bus.clock.monotonic()
                    stamp = now if at is None else min(now, max(at, record.received_at))
                    transition(record, stamp, *args)
                    if record.answered_at is not None and lifetime.is_over(record, now):
                        self._end(record)
        except Exception as error:
            bus.errors.record("tracker", error)

    def add_tokens(self, counts: Iterable[tuple[Record, int, int]]) -> None:
        """(record, sequence, tokens) for a whole step, which pays for the lock and clock once."""
        try:
            with self._lock:
                step.tokens(self._context, self._bus.clock.monotonic(), counts)
        except Exception as error:
            self._bus.errors.record("tracker", error)

    def emit(
        self,
        record: Record,
        kind: Kind,
        data: dict[str, Any],
        source: Source,
        at: float | None = None,
    ) -> None:
        """An event that belongs to the request and changes no state."""
        with self._lock:
            if record.outcome is None:
                self.apply(record, publishing.emit_data, kind, data, source, at=at)
            elif kind.name in _KINDS_AFTER_OUTCOME:
                self._bus.publish_data(kind, data, source, record.id, at)

    def end(self, record: Record, verdict: Verdict | None = None) -> None:
        """The HTTP exchange is over, and so is the request unless its work goes on. With no
        verdict, the response has ended and is judged by what it held."""
        if record.outcome is None:
            self.apply(record, self._close_exchange, verdict)

    def app_returned(self, record: Record, on_end: Callable[[], None]) -> bool:
        """Returns whether the request has ended. If not, `on_end` is called when it does, under
        the lock and on any thread."""
        with self._lock:
            lifetime.app_returned(record)
            self.apply(record, http.time_passed)
            if record.outcome is None:
                self._waiters[record] = on_end
            return record.outcome is not None

    def end_now(self, record: Record) -> None:
        """For a request whose exchange is closed, on a node that cannot wait for its work."""
        with self._lock, self._bus.errors.guard("tracker"):
            if record.outcome is None and record.answered_at is not None:
                self._end(record)

    def note_reports_lost(self) -> None:
        for record in self.in_flight():
            self.apply(record, engine.reports_lost)

    def note_engine_death(self, reason: FailReason, error_type: str | None) -> None:
        with self._lock:
            for record in self.in_flight():
                self.apply(record, engine.died, reason, error_type)

    def tick(self, now: float) -> None:
        for record in self.in_flight():
            if now >= record.progress.due or record.answered_at is not None:
                self.apply(record, http.time_passed)

    def engine_has_work(self) -> bool:
        """An engine that is driven by its stream pauses while the client is not reading."""
        with self._lock:
            records = (r for r in self._in_flight.values() if not r.http.client_blocked)
            if not self._context.engine.reports_requests:
                return any(record.http.admitted_at is not None for record in records)
            return any(record.engine.active for record in records)

    def in_flight(self) -> list[Record]:
        """Oldest first."""
        with self._lock:
            return list(self._in_flight.values())

    def any_in_flight(self) -> bool:
        return bool(self._in_flight)

    def has_ended(self, record: Record) -> bool:
        """If so, those who asked to be told have been."""
        with self._lock:
            return record.outcome is not None

    def all(self) -> list[Record]:
        with self._lock:
            return list(itertools.chain(self._in_flight.values(), *self._history.values()))

    def find(self, any_id: str) -> Record | None:
        """By our id, else the newest request with that client id or response id."""
        records = self.all()
        ours = next((record for record in records if record.id == any_id), None)
        theirs = (r for r in records if any_id in (r.client_id, r.response.response_id))
        return ours or max(theirs, key=lambda record: record.received_at, default=None)

    def timeline(self, record: Record, *, with_events: bool = True) -> dict[str, Any]:
        with self._lock:
            return timeline_of(record, self._bus.clock.monotonic(), with_events=with_events)

    def read_in_flight(
        self, record: Record, read: Callable[[Record, float, *Args], T], *args: *Args
    ) -> T | None:
        """`None` if it has ended."""
        with self._lock:
            return None if record.outcome else read(record, self._bus.clock.monotonic(), *args)

    def _close_exchange(self, record: Record, at: float, verdict: Verdict | None) -> None:
        lifetime.close_exchange(record, at, verdict)
        for notify in self._on_abandoned if record.abandoned else ():
            notify(record)

    def _end(self, record: Record) -> None:
        verdict = lifetime.final_verdict(record)
        del self._in_flight[record.id]
        try:
            for notify in self._on_ending:
                notify(record)
            ending.end(record, lifetime.last_heard_at(record), verdict)
        finally:
            self._history[verdict.outcome].keep(record)
            if (waiter := self._waiters.pop(record, None)) is not None:
                waiter()
        for notify in self._on_ended:
            notify(record)
