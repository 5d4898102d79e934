"""Saves requests and the node's events once a second, on a thread of its own."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from inferpulse.events.bus import Bus
from inferpulse.events.catalogue import KINDS
from inferpulse.events.event import Event
from inferpulse.events.identity import NodeIdentity
from inferpulse.events.pacing import UNPACED, Pacer
from inferpulse.requests.record import Record
from inferpulse.requests.store import RequestStore
from inferpulse.steps.attribution import LATE_STEP_S, Attribution
from inferpulse.storage.history.backlog import MAX_EVENTS, Backlog
from inferpulse.storage.history.output import NAME, Output
from inferpulse.storage.incident_summary import CAUSES

T = TypeVar("T")

INTERVAL_S = 1.0
# Records are large. Only a disk that hangs lets this many wait to become rows.
MAX_WAITING = 4096
_WAKE_AT = 1024
_TAKEN_AT_ONCE = 256
# For this long a write gives way to the streams. Then it must finish, or it would fall behind.
_PACED_S = 0.4
# Longer than a query's: each pause costs CPU, and this runs all day.
_WORK_S = 0.0005
_TOO_FREQUENT = (
    *("request_capacity_changed", "lane_capacity_changed", "session_capacity_changed"),
    *("resource_pressure_changed", "resource_allocation_completed"),
)
_SAVED_KINDS = {
    *(name for name, kind in KINDS.items() if kind.family in ("node", "resource", "diagnostic")),
    *("cache_pressure_crossed", "cache_pressure_cleared", "cache_reset"),
} - {*_TOO_FREQUENT}


class Recorder:
    """A request's path pays for one append."""

    def __init__(
        self,
        bus: Bus,
        node: NodeIdentity,
        store: RequestStore,
        attribution: Attribution,
        make_output: Callable[[Pacer], Output],
    ) -> None:
        self._bus = bus
        self._store = store
        self._attribution = attribution
        self._paced_until = 0.0
        pacer = Pacer(
            lambda: store.any_in_flight() and time.monotonic() < self._paced_until, _WORK_S
        )
        self.output = make_output(pacer)
        self._backlog = Backlog(node, store, attribution, pacer)
        self._ended: deque[Record] = deque()
        # Those beyond `MAX_WAITING` get no row. `tick` adds up their usage.
        self._overflow: deque[Record] = deque(maxlen=MAX_WAITING)
        self._overflow_usage = Backlog(node, store, attribution, UNPACED)
        self._overflow_lock = threading.Lock()
        self._events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._asked: deque[Future[None]] = deque(maxlen=64)
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._is_node_known = self._closing = False

    def start(self) -> None:
        """From now on, an end without `close` is an unclean stop."""
        self._store.on_ended(self._note_ended)
        self._bus.consume(_SAVED_KINDS, self._note_event)
        arguments = weakref.ref(self), self._wake, self.output.run_file.remove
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

    def tick(self, now: float) -> None:
        """From another thread, since the recorder's may be stuck on the disk."""
        if self._overflow:
            self._add_up_overflow()
            self.output.failed("the disk is too slow, so only usage is kept")

    def close(self) -> None:
        self._closing = True
        self._wake.set()

    def join(self, timeout: float) -> None:
        if self._thread is not None:
            self._thread.join(timeout)

    def _note_ended(self, record: Record) -> None:
        if self._closing:
            return
        if (waiting := len(self._ended)) >= MAX_WAITING:
            self._bus.count_loss(NAME, "terminal")
            self._overflow.append(record)
            return
        self._ended.append(record)
        if waiting == _WAKE_AT:
            self._wake.set()

    def _note_event(self, event: Event) -> None:
        is_fault = event.kind in CAUSES
        if event.request_id is None or is_fault:
            self._events.append(event)
        if is_fault:  # the process may be about to die
            self._wake.set()

    def _run_once(self) -> bool:
        """Returns whether to go on."""
        closing, asked = self._closing, _take(self._asked, len(self._asked))
        try:
            self.output.recover()
            if self._is_node_known or closing:
                self._collect(is_urgent=closing or bool(asked), closing=closing)
                self.output.write(self._backlog)
        except Exception as error:
            self._bus.errors.note(NAME, error)
            self.output.failed(type(error).__name__)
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
        self._paced_until = 0.0 if closing else time.monotonic() + _PACED_S
        in_flight = self._store.in_flight()
        taken = self._add_ended(len(self._ended) if closing else count)
        # Read in this order, a request that ends meanwhile is in one of the two.
        running = [record for record in in_flight if record.id not in taken]
        backlog.update_in_flight(running, list(self._ended.copy()))
        backlog.add_events(_take(self._events, len(self._events)))
        if self._overflow:
            self._add_up_overflow()
        with self._overflow_lock:
            backlog.take_totals(self._overflow_usage)
        if closing:
            self._add_ended(len(self._ended))
            backlog.ended += backlog.in_flight.values()
            backlog.in_flight = {}

    def _add_up_overflow(self) -> None:
        with self._overflow_lock:
            self._overflow_usage.add_usage_only(_take(self._overflow, len(self._overflow)))

    def _add_ended(self, count: int) -> set[str]:
        """A few at a time, so that `MAX_WAITING` bounds the records held. Returns their ids."""
        ids = set[str]()
        for left in range(count, 0, -_TAKEN_AT_ONCE):
            records = _take(self._ended, min(left, _TAKEN_AT_ONCE))
            ids.update(record.id for record in records)
            if dropped := self._backlog.add_ended(records):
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
    with suppress(OSError):
        stop()


def _take(queue: deque[T], count: int) -> list[T]:
    return [queue.popleft() for _ in range(count)]
