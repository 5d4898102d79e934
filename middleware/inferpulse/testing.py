"""Helpers for testing code that uses inferpulse: captured events and a clock moved by hand."""

import asyncio
import heapq
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from inferpulse.common.clock import Clock, Timer
from inferpulse.pulse import Pulse
from inferpulse.schema.event import Event

__all__ = ["CapturedEvents", "ManualClock", "capture_events"]

_MAX_REPEATS_PER_ADVANCE = 2000


class CapturedEvents(list[Event]):
    """Events in order. Each is here by the time that the call which caused it returns."""

    def __init__(self) -> None:
        super().__init__()
        self._grown = threading.Condition()

    def kinds(self, request_id: str | None = None) -> list[str]:
        """The kinds so far: all of them, or one request's."""
        return [event.kind for event in self if request_id in (None, event.request_id)]

    def of(self, kind: str, request_id: str | None = None, **data: Any) -> list[Event]:
        """The events of one kind whose data has the given values."""
        return [
            event
            for event in self
            if event.kind == kind
            and request_id in (None, event.request_id)
            and all(event.data.get(name) == value for name, value in data.items())
        ]

    def wait_for(
        self,
        kind: str,
        request_id: str | None = None,
        *,
        count: int = 1,
        timeout: float = 10.0,
        **data: Any,
    ) -> Event:
        """Block until `count` such events exist, and return that last one. In async code, call
        it through `asyncio.to_thread`."""
        with self._grown:
            if not self._grown.wait_for(
                lambda: len(self.of(kind, request_id, **data)) >= count, timeout
            ):
                seen = ", ".join(self.kinds(request_id)[-30:]) or "nothing"
                raise TimeoutError(f"No {kind} number {count} in {timeout:g} s. Last seen: {seen}.")
            return self.of(kind, request_id, **data)[count - 1]

    def _add(self, event: Event) -> None:
        with self._grown:
            self.append(event)
            self._grown.notify_all()


@contextmanager
def capture_events(pulse: Pulse) -> Iterator[CapturedEvents]:
    """Collect every event that `pulse` publishes inside the block. With the companion in a
    process, events arrive a moment later, as a subscriber's do."""
    from inferpulse.companion.session import Session

    events, runtime = CapturedEvents(), pulse._get_runtime()
    with ExitStack() as stack:
        if isinstance(session := runtime.link.thread_companion(), Session) and (
            pulse.config.companion != "process"
        ):
            stack.callback(runtime.link.apply_inline())
            stack.callback(session.companion.bus.consume_all(events._add))
        else:
            stack.callback(pulse.subscribe(events._add))
        yield events


@dataclass(order=True)
class _ManualTimer:
    due: float
    order: int
    callback: Callable[[], object] = field(compare=False)
    interval: float | None = field(compare=False, default=None)
    cancelled: bool = field(compare=False, default=False)

    def cancel(self) -> None:
        self.cancelled = True


class ManualClock(Clock):
    """Pass it as `clock=`. Deadlines, stalls, drains and progress then wait for `advance`.
    Readiness checks, exports and GPU readings are real I/O, and keep to real time."""

    def __init__(self, unix_time: float = 1_800_000_000.0) -> None:
        self._now = 0.0
        self._timers: list[_ManualTimer] = []
        self._order = itertools.count()
        self._lock = threading.Lock()
        self.monotonic = lambda: self._now
        self.unix = lambda: unix_time + self._now

    def advance(self, seconds: float) -> None:
        """Move on, from any thread. Periodic work runs before this returns; a request's own
        timers are handed to its event loop."""
        if seconds < 0:
            raise ValueError("A clock cannot go back.")
        end = self._now + seconds
        while (alarm := self._pop_due(end)) is not None:
            self._now = max(self._now, alarm.due)
            if not alarm.cancelled:
                alarm.callback()
            if alarm.interval is not None and not alarm.cancelled:
                alarm.due += max(alarm.interval, seconds / _MAX_REPEATS_PER_ADVANCE)
                # A long advance stretches the interval, which must not affect the next advance.
                alarm.due = min(alarm.due, end + alarm.interval)
                self._push(alarm)
        self._now = end

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        loop = asyncio.get_running_loop()

        def hand_over() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(lambda: alarm.cancelled or callback())

        alarm = _ManualTimer(self._now + delay, next(self._order), hand_over)
        return self._push(alarm)

    def repeat(self, interval: float, method: Callable[[], None]) -> Timer:
        return self._push(_ManualTimer(self._now + interval, next(self._order), method, interval))

    def _push(self, alarm: _ManualTimer) -> _ManualTimer:
        with self._lock:
            heapq.heappush(self._timers, alarm)
        return alarm

    def _pop_due(self, end: float) -> _ManualTimer | None:
        with self._lock:
            return (
                heapq.heappop(self._timers) if self._timers and self._timers[0].due <= end else None
            )
