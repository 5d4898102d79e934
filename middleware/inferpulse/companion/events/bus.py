"""Numbers events, applies them to state at once, and hands them to readers without waiting."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from threading import RLock
from typing import Any, NamedTuple

from msgspec.structs import asdict

from inferpulse.common.clock import Clock
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.companion.events.published import Data, Published
from inferpulse.companion.events.subscription import Subscription
from inferpulse.companion.restorable import Restorable
from inferpulse.schema.codes import Delivery, Source
from inferpulse.schema.event import Event
from inferpulse.schema.payload import Kind, Payload, check_declared

REPLAY_EVENTS = 4096
REPLAY_PROGRESS_EVENTS = 512
DIAGNOSTICS_PER_SECOND = 20

Consumer = Callable[[Event], None]


class Replay(NamedTuple):
    events: list[Event]
    # Older events were asked for, and are no longer kept.
    expired: bool


class BusLosses(NamedTuple):
    """What went wrong on the bus since it was last asked."""

    # By consumer and delivery class.
    dropped: dict[str, dict[Delivery, int]]
    # The names of the readers that were cut off for falling behind.
    disconnected: list[str]
    reducer_errors: int
    # The kind of event, and the type of error.
    last_reducer_error: tuple[str, str] | None


class Bus(Restorable):
    SAVED = ("seq",)

    def __init__(self, clock: Clock, errors: InternalErrors, lock: RLock, instance: str) -> None:
        """Consumers run under `lock`, so they must not block or call a user's code."""
        self.clock = clock
        self.errors = errors
        self.instance = instance
        # The facts being applied have been published before, so readers do not get their events.
        self.is_replaying = False
        self.seq = 0
        self.subscriptions: tuple[Subscription, ...] = ()
        self._lock = lock
        # By consumer. Subscriptions count their own.
        self._dropped: defaultdict[str, Counter[Delivery]] = defaultdict(Counter)
        self._reducer_errors = 0
        self._last_reducer_error: tuple[str, str] | None = None
        self.unix_offset = clock.unix() - clock.monotonic()
        self._consumers: dict[str, tuple[Consumer, ...]] = {}
        self._consumers_of_all: tuple[Consumer, ...] = ()
        # Progress has a ring of its own, so that it cannot push other events out of replay.
        self._recent: deque[Published] = deque(maxlen=REPLAY_EVENTS)
        self._recent_progress: deque[Published] = deque(maxlen=REPLAY_PROGRESS_EVENTS)
        self._diagnostic_windows: dict[str, tuple[float, int]] = {}

    def publish(
        self,
        payload: Payload,
        source: Source,
        request_id: str | None = None,
        at: float | None = None,
    ) -> Event | None:
        """`at` is a monotonic time. Returns `None` if the event was rate-limited."""
        if self.errors.strict:
            check_declared(payload, source)
        return self.publish_data(payload.kind, asdict(payload), source, request_id, at)

    def publish_data(
        self,
        kind: Kind,
        data: dict[str, Any],
        source: Source,
        request_id: str | None = None,
        at: float | None = None,
    ) -> Event | None:
        with self._lock:
            time = self.unix_time(self.clock.monotonic() if at is None else at)
            published = self.publish_locked(kind, data, source, request_id, time)
        return None if published is None else published.to_event()

    def publish_locked(
        self, kind: Kind, data: Data, source: Source, request_id: str | None, time: float
    ) -> Published | None:
        """For a caller that holds the lock. `time` is Unix time."""
        name, delivery = kind.name, kind.delivery
        limited = delivery == "diagnostic" and not kind.clears and self._over_rate(kind)
        if not limited:
            self.seq += 1
        published = Published(self.instance, self.seq, time, kind, source, request_id, data)
        consumers = self._consumers.get(name, ())
        if limited:
            # The rate limit spares readers. State must still be right, so consumers get it.
            self._apply(published.to_event(), consumers)
            return None
        (self._recent_progress if delivery == "progress" else self._recent).append(published)
        if consumers or self.subscriptions or self._consumers_of_all:
            event = published.to_event()
            # Readers first: a consumer may publish in turn, and readers must see `seq` rise.
            for subscription in () if self.is_replaying else self.subscriptions:
                subscription.offer(event, kind)
            self._apply(event, self._consumers_of_all + consumers)
        return published

    def consume(self, kinds: Iterable[str], consumer: Consumer) -> None:
        """Apply these kinds on the emitter's stack, where no queue can lose them."""
        for name in kinds:
            self._consumers[name] = (*self._consumers.get(name, ()), consumer)

    def consume_all(self, consumer: Consumer) -> Callable[[], None]:
        """As `consume`, for every event that readers get. Returns the function that ends it."""

        def stop() -> None:
            with self._lock:
                self._consumers_of_all = tuple(
                    c for c in self._consumers_of_all if c is not consumer
                )

        with self._lock:
            self._consumers_of_all += (consumer,)
        return stop

    def subscribe(self, subscription: Subscription, after_seq: int | None = None) -> Replay:
        """Start filling it, until it is closed. With `after_seq`, also returns the kept events
        since then; none falls between those and the subscription's first."""
        with self._lock:
            self.subscriptions += (subscription,)
            return Replay([], False) if after_seq is None else self.replay(after_seq)

    def replay(self, after_seq: int = 0) -> Replay:
        """The kept events after `after_seq`."""
        with self._lock:
            recent, progress = list(self._recent), list(self._recent_progress)
        expired = len(recent) == REPLAY_EVENTS and recent[0].seq > after_seq + 1
        merged = heapq.merge(recent, progress, key=attrgetter("seq"))
        return Replay([one.to_event() for one in merged if one.seq > after_seq], expired)

    @contextmanager
    def applying(self, *, is_replay: bool) -> Iterator[None]:
        """Around a batch of facts."""
        with self._lock:
            self.is_replaying = is_replay
            try:
                yield
            finally:
                self.is_replaying = False

    def skip_to(self, seq: int) -> None:
        """An earlier companion has used the numbers up to that one."""
        with self._lock:
            self.seq = max(self.seq, seq)

    def count_loss(self, consumer: str, delivery: Delivery, count: int = 1) -> None:
        with self._lock:
            self._dropped[consumer][delivery] += count

    def take_losses(self) -> BusLosses:
        """Also lets go of the subscriptions that have closed, now that theirs are counted."""
        with self._lock:
            subscriptions = self.subscriptions
            self.subscriptions = tuple(s for s in subscriptions if not s.closed)
            dropped = {**self._dropped, **{s.name: s.take_losses() for s in subscriptions}}
            losses = BusLosses(
                {consumer: dict(counts) for consumer, counts in dropped.items() if counts},
                [s.name for s in subscriptions if s.disconnected],
                self._reducer_errors,
                self._last_reducer_error,
            )
            self._dropped.clear()
            self._reducer_errors, self._last_reducer_error = 0, None
            return losses

    def unix_time(self, monotonic: float) -> float:
        return self.unix_offset + monotonic

    def now(self) -> float:
        """In Unix seconds."""
        return self.unix_time(self.clock.monotonic())

    def follow_wall_clock(self) -> None:
        """Pick up a step of the system clock, but not the jitter between two reads."""
        offset = self.clock.unix() - self.clock.monotonic()
        if abs(offset - self.unix_offset) > 0.1:
            self.unix_offset = offset

    def _apply(self, event: Event, consumers: tuple[Consumer, ...]) -> None:
        for consume in consumers:
            try:
                consume(event)
            except Exception as error:
                self._reducer_errors += 1
                self._last_reducer_error = (event.kind, type(error).__name__)
                self.errors.record("reducer", error)

    def _over_rate(self, kind: Kind) -> bool:
        now = self.clock.monotonic()
        opened_at, count = self._diagnostic_windows.get(kind.name, (now, 0))
        if now - opened_at >= 1:
            opened_at, count = now, 0
        self._diagnostic_windows[kind.name] = (opened_at, count + 1)
        if count >= DIAGNOSTICS_PER_SECOND:
            self.count_loss("rate_limit", "diagnostic")
        return count >= DIAGNOSTICS_PER_SECOND
