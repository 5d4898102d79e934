"""Saves requests and the node's events once a second, on a thread of its own."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.requests.store import RequestStore
from inferpulse.companion.analysis.steps.attribution import LATE_STEP_S, Attribution
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.history.backlog import MAX_EVENTS, Backlog
from inferpulse.companion.store.history.output import NAME, Output
from inferpulse.companion.store.history.unowned import UnownedUsage
from inferpulse.companion.store.incident_summary import CAUSES
from inferpulse.companion.store.rows import Row, Total
from inferpulse.companion.store.run_notes import Note
from inferpulse.schema.catalogue import KINDS
from inferpulse.schema.event import Event

T = TypeVar("T")

INTERVAL_S = 1.0
# Records are large. Only a disk that hangs lets this many wait to become rows.
MAX_WAITING = 4096
_WAKE_AT = 1024
_TAKEN_AT_ONCE = 256
_TOO_FREQUENT = (
    *("request_capacity_changed", "lane_capacity_changed", "session_capacity_changed"),
    *("resource_pressure_changed", "resource_allocation_completed"),
)
_SAVED_KINDS = {
    *(name for name, kind in KINDS.items() if kind.family in ("node", "resource", "diagnostic")),
    *("cache_pressure_crossed", "cache_pressure_cleared", "cache_reset"),
} - {*_TOO_FREQUENT}


class Unsaved(NamedTuple):
    """What a replacement must write, unless it turns out to have been written."""

    records: list[Record]
    # These wait for a disk that has failed.
    rows: list[Row]
    totals: list[Total]


class Recorder:
    def __init__(
        self,
        bus: Bus,
        node: NodeIdentity,
        store: RequestStore,
        attribution: Attribution,
        output: Output,
        unowned: UnownedUsage,
        take_notes: Callable[[bool], list[Note]],
        replaced_at: float | None,
    ) -> None:
        """A request that ended before `replaced_at` may have a row already. `take_notes` is told
        whether it is the last call."""
        self._bus = bus
        self._store = store
        self._attribution = attribution
        self.output = output
        self._unowned = unowned
        self._take_notes = take_notes
        self._replaced_at = replaced_at
        # By id, until an attempt has been made to write their rows.
        self._unsaved: dict[str, Record] = {}
        self._taken: set[str] = set()
        self._inherited = Unsaved([], [], [])
        self._backlog = Backlog(node, store, attribution)
        self._ended: deque[Record] = deque()
        # Those beyond `MAX_WAITING` get no row. `tick` adds up their usage.
        self._overflow: deque[Record] = deque(maxlen=MAX_WAITING)
        self._overflow_usage = Backlog(node, store, attribution)
        self._overflow_lock = threading.Lock()
        self._events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._asked: deque[Future[None]] = deque(maxlen=64)
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._is_node_known = self._closing = self._is_abandoned = False

    def start(self) -> None:
        """From now on, an end without `close` is an unclean stop."""
        self._unowned.start()
        self._store.on_ended(self.note_ended)
        self._bus.consume(_SAVED_KINDS, self._note_event)
        arguments = weakref.ref(self), self._wake, self.output.close
        self._thread = threading.Thread(None, _run, "inferpulse-history", arguments, daemon=True)
        self._thread.start()

    def begin_writing(self) -> None:
        """Rows name their node, whose id is known only once its workers have found each other."""
        self._is_node_known = True
        self._wake.set()

    def save_now(self) -> Future[None]:
        """It is done once an attempt has been made to write all that has ended."""
        done: Future[None] = Future()
        if self._thread is None or self._closing:
            done.set_result(None)
        else:
            self._asked.append(done)
            self._wake.set()
        return done

    def is_only_holder(self) -> bool:
        """Whether a request that has ended is neither in memory nor saved."""
        return any(self._store.get(one) is None for one in self._unsaved.copy())

    def unsaved(self) -> Unsaved:
        records, backlog, inherited = self._unsaved.copy(), self._backlog, self._inherited
        waiting = *inherited.rows, *backlog.served, *backlog.refused
        rows = {row.columns.id: row for row in waiting if row.columns.id not in records}
        return Unsaved([*records.values()], [*rows.values()], [*inherited.totals, *backlog.totals])

    def take_over(self, unsaved: Unsaved) -> None:
        self._inherited = unsaved._replace(records=[])
        for record in unsaved.records:
            self.note_ended(record)

    def tick(self, now: float) -> None:
        """From another thread, since the recorder's may be stuck on the disk."""
        if self._overflow:
            self._add_up_overflow()
            self.output.failed("the disk is too slow, so only usage is kept")

    def close(self) -> None:
        self._closing = True
        self._wake.set()

    def abandon(self) -> None:
        """As `close`, but what has been noted is left to the companion that takes over."""
        self._is_abandoned = True
        self.close()

    def join(self, timeout: float) -> None:
        if self._thread is not None:
            self._thread.join(timeout)

    def note_ended(self, record: Record) -> None:
        if self._closing:
            return
        if (waiting := len(self._ended)) >= MAX_WAITING:
            self._bus.count_loss(NAME, "terminal")
            self._overflow.append(record)
            return
        self._unsaved[record.id] = record
        self._ended.append(record)
        if waiting == _WAKE_AT:
            self._wake.set()

    def _note_event(self, event: Event) -> None:
        is_fault = event.kind in CAUSES
        was_saved = self._replaced_at is not None and self._bus.is_replaying
        if (event.request_id is None or is_fault) and not was_saved:
            self._events.append(event)
        if is_fault:  # the process may be about to die
            self._wake.set()

    def _run_once(self) -> bool:
        """Returns whether to go on."""
        closing, asked = self._closing, _take(self._asked, len(self._asked))
        try:
            self.output.recover()
            if self._is_node_known or (closing and not self._is_abandoned):
                self._collect(is_urgent=closing or bool(asked), closing=closing)
                self.output.write(self._backlog)
        except Exception as error:
            self._bus.errors.note(NAME, error)
            self.output.failed(type(error).__name__)
        while self._taken:
            self._unsaved.pop(self._taken.pop(), None)
        for done in asked:
            if done.set_running_or_notify_cancel():
                done.set_result(None)
        return not closing

    def _collect(self, *, is_urgent: bool, closing: bool) -> None:
        backlog, count = self._backlog, len(self._ended)
        if count and is_urgent:
            self._attribution.catch_up()
        elif 0 < count < _WAKE_AT:
            self._wake.wait(LATE_STEP_S)  # for their last steps to be reported
        if any(inherited := self._inherited):
            saved = self.output.find_saved([row.columns.id for row in inherited.rows])
            self._inherited = Unsaved([], [], [])
            backlog.add_rows(row for row in inherited.rows if row.columns.id not in saved)
            backlog.add_totals(inherited.totals)
        in_flight = self._store.in_flight()
        taken = self._add_ended(len(self._ended) if closing else count)
        # Read in this order, a request that ends meanwhile is in one of the two.
        running = [record for record in in_flight if record.id not in taken]
        backlog.update_in_flight(running, list(self._ended.copy()))
        backlog.add_events(_take(self._events, len(self._events)))
        backlog.add_notes(self._take_notes(closing))
        if self._overflow:
            self._add_up_overflow()
        with self._overflow_lock:
            totals, self._overflow_usage.totals = self._overflow_usage.totals, []
        if totals := totals + self._unowned.take(is_urgent=is_urgent):
            backlog.add_totals(totals)
        if closing:
            self._add_ended(len(self._ended))
            backlog.served += backlog.in_flight.values()
            backlog.in_flight = {}

    def _without_saved(self, records: list[Record]) -> list[Record]:
        if (until := self._replaced_at) is None:
            return records
        doubtful = [record.id for record in records if (record.ended_at or 0) < until]
        saved = self.output.find_saved(doubtful) if doubtful else set()
        return [record for record in records if record.id not in saved]

    def _add_up_overflow(self) -> None:
        with self._overflow_lock:
            self._overflow_usage.add_usage_only(_take(self._overflow, len(self._overflow)))

    def _add_ended(self, count: int) -> set[str]:
        """A few at a time, so that `MAX_WAITING` bounds the records held. Returns their ids."""
        ids = set[str]()
        for left in range(count, 0, -_TAKEN_AT_ONCE):
            records = _take(self._ended, min(left, _TAKEN_AT_ONCE))
            ids.update(record.id for record in records)
            self._taken |= ids
            if dropped := self._backlog.add_ended(self._without_saved(records)):
                self._bus.count_loss(NAME, "terminal", dropped)
        return ids


def _run(reference: weakref.ref[Recorder], wake: threading.Event, stop: Callable[[], None]) -> None:
    """By weak reference, so that an app which was never shut down can be freed."""
    while (recorder := reference()) is not None:
        wake.clear()
        due = time.monotonic() + INTERVAL_S
        if not recorder._run_once():
            break
        del recorder
        wake.wait(due - time.monotonic())
    stop()


def _take(queue: deque[T], count: int) -> list[T]:
    return [queue.popleft() for _ in range(count)]
