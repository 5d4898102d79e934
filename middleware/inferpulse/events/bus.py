"""Numbers events, applies them to state at once, and hands them to readers without waiting."""

import heapq
import secrets
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import msgspec
from msgspec.structs import asdict

from inferpulse.events.clock import Clock
from inferpulse.events.codes import Delivery, Source
from inferpulse.events.event import SCHEMA_VERSION, Event
from inferpulse.events.internal_errors import InternalErrors
from inferpulse.events.payload import Kind, Payload
from inferpulse.events.subscription import Subscription

REPLAY_EVENTS = 4096
REPLAY_PROGRESS_EVENTS = 512
DIAGNOSTICS_PER_SECOND = 20

Consumer = Callable[[Event], None]


class Bus:
    def __init__(self, clock: Clock, errors: InternalErrors) -> None:
        self.clock = clock
        self.errors = errors
        self.instance = secrets.token_hex(4)
        # Trackers and consumers share this lock, so that a reader who holds it sees whole
        # transitions. Nothing that holds it does I/O or calls a user's code.
        self.lock = threading.RLock()
        self.seq = 0
        self.subscriptions: tuple[Subscription, ...] = ()
        # Not yet reported, by consumer. Subscriptions count their own.
        self.losses: defaultdict[str, Counter[Delivery]] = defaultdict(Counter)
        self.reducer_errors = 0
        self.last_reducer_error: tuple[str, str] | None = None
        self._unix_offset = clock.unix() - clock.monotonic()
        self._consumers: dict[str, tuple[Consumer, ...]] = {}
        self._taps: tuple[Consumer, ...] = ()
        # Progress has a ring of its own, so that it cannot push other events out of replay.
        self._recent: deque[Event] = deque(maxlen=REPLAY_EVENTS)
        self._recent_progress: deque[Event] = deque(maxlen=REPLAY_PROGRESS_EVENTS)
        self._diagnostic_windows: dict[str, tuple[float, int]] = {}

    def publish(
        self,
        payload: Payload,
        source: Source,
        request_id: str | None = None,
        at: float | None = None,
    ) -> Event | None:
        """`at` is a monotonic time. Returns `None` if the event was rate-limited."""
        data = asdict(payload)
        if self.errors.strict:
            check_declared(payload.kind, source, data)
        return self.publish_data(payload.kind, data, source, request_id, at)

    def publish_data(
        self,
        kind: Kind,
        data: dict[str, Any],
        source: Source,
        request_id: str | None = None,
        at: float | None = None,
    ) -> Event | None:
        with self.lock:
            return self.publish_locked(kind, data, source, request_id, at)

    def publish_locked(
        self,
        kind: Kind,
        data: dict[str, Any],
        source: Source,
        request_id: str | None,
        at: float | None,
    ) -> Event | None:
        """For a caller that holds the lock."""
        name, delivery = kind.name, kind.delivery
        if delivery == "diagnostic" and not kind.clears and self._over_rate(kind):
            return None
        self.seq = seq = self.seq + 1
        time = self._unix_offset + (self.clock.monotonic() if at is None else at)
        event = Event(
            SCHEMA_VERSION, self.instance, seq, time, name, kind.family, source, request_id, data
        )
        (self._recent_progress if delivery == "progress" else self._recent).append(event)
        # Readers first: a consumer may publish in turn, and readers must see `seq` rise.
        for subscription in self.subscriptions:
            subscription.offer(event, kind)
        for consume in self._taps + self._consumers.get(name, ()):
            try:
                consume(event)
            except Exception as error:
                self.reducer_errors += 1
                self.last_reducer_error = (name, type(error).__name__)
                self.errors.record("reducer", error)
        return event

    def consume(self, kinds: Iterable[str], consumer: Consumer) -> None:
        """Apply these kinds on the emitter's stack, where no queue can lose them."""
        for name in kinds:
            self._consumers[name] = (*self._consumers.get(name, ()), consumer)

    def tap(self, consumer: Consumer) -> Callable[[], None]:
        """As `consume`, for every kind. Returns the function that ends it."""

        def untap() -> None:
            with self.lock:
                self._taps = tuple(tap for tap in self._taps if tap is not consumer)

        with self.lock:
            self._taps += (consumer,)
        return untap

    def attach(self, subscription: Subscription) -> None:
        """The subscription leaves the bus by itself once it is closed."""
        with self.lock:
            self.subscriptions += (subscription,)

    def replay(self, after_seq: int = 0) -> tuple[list[Event], bool]:
        """The kept events after `after_seq`, and whether others may have been forgotten."""
        with self.lock:
            recent, progress = list(self._recent), list(self._recent_progress)
        forgotten = len(recent) == REPLAY_EVENTS and recent[0].seq > after_seq + 1
        merged = heapq.merge(recent, progress, key=attrgetter("seq"))
        return [event for event in merged if event.seq > after_seq], forgotten

    def count_loss(self, consumer: str, delivery: Delivery, count: int = 1) -> None:
        with self.lock:
            self.losses[consumer][delivery] += count

    def unix_time(self, monotonic: float) -> float:
        return self._unix_offset + monotonic

    def follow_wall_clock(self) -> None:
        """Pick up a step of the system clock, but not the jitter between two reads."""
        offset = self.clock.unix() - self.clock.monotonic()
        if abs(offset - self._unix_offset) > 0.1:
            self._unix_offset = offset

    def _over_rate(self, kind: Kind) -> bool:
        now = self.clock.monotonic()
        opened_at, count = self._diagnostic_windows.get(kind.name, (now, 0))
        if now - opened_at >= 1:
            opened_at, count = now, 0
        self._diagnostic_windows[kind.name] = (opened_at, count + 1)
        if count >= DIAGNOSTICS_PER_SECOND:
            self.count_loss("rate_limit", "diagnostic")
        return count >= DIAGNOSTICS_PER_SECOND


def check_declared(kind: Kind, source: Source, data: dict[str, Any]) -> None:
    if source not in kind.sources:
        raise ValueError(f"{kind.name} is not declared to come from {source}")
    msgspec.convert(data, kind.payload)
