"""Notices when the server's event loop is late, and whether garbage collection held it up."""

import asyncio
import contextvars
import gc
import time
import weakref
from collections import deque
from collections.abc import Callable

from inferpulse.schema.facts import LoopWasLate
from inferpulse.schema.intervals import Interval
from inferpulse.server.link.link import FLUSH_S, Link

CHECK_S = FLUSH_S
LATE_S = 0.05
# A delay is seen only from the timer's due time on, so a busy loop is checked more often.
_BUSY_CHECK_S = 0.005
_BUSY_FOR_S = 0.5
_LONG_COLLECTION_S = 0.005
_MAX_COLLECTIONS = 64


class LoopWatch:
    """A timer on the loop, which runs only while there are requests. It also sends the facts."""

    def __init__(
        self, link: Link, has_requests: Callable[[], object], *, in_real_time: bool
    ) -> None:
        """Lateness is in real time, so it is not noted beside a clock that is moved by hand."""
        self.checks = 0
        self._link = link
        self._has_requests = has_requests
        self._in_real_time = in_real_time
        self._stopped = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._due = self._busy_until = 0.0
        self._collections: deque[Interval] = deque(maxlen=_MAX_COLLECTIONS)
        self._collecting_since = 0.0
        self._forget_callback: Callable[[], object] | None = None

    def start(self) -> None:
        if self._in_real_time and self._forget_callback is None:
            # By weak reference, since a server with no lifespan never says that it has stopped.
            method = weakref.WeakMethod(self._on_collection)

            def on_collection(phase: str, info: object) -> None:
                if (bound := method()) is not None:
                    bound(phase)

            gc.callbacks.append(on_collection)
            self._forget_callback = weakref.finalize(self, gc.callbacks.remove, on_collection)

    def stop(self) -> None:
        self._stopped = True
        if self._forget_callback is not None:
            self._forget_callback()

    def watch(self, loop: asyncio.AbstractEventLoop) -> None:
        """Call on that loop, with each request."""
        if loop is not self._loop and not self._stopped:
            self._set_timer(loop, time.monotonic())
            self._loop = loop

    def late_since(self) -> float | None:
        """If it is late now."""
        loop, due = self._loop, self._due
        is_late = loop is not None and loop.is_running() and time.monotonic() - due > LATE_S
        return due if is_late and self._in_real_time else None

    def _set_timer(self, loop: asyncio.AbstractEventLoop, now: float) -> None:
        delay = _BUSY_CHECK_S if now < self._busy_until else CHECK_S
        self._due = now + delay
        # With an empty context, or the timer would keep a request's alive.
        loop.call_later(delay, self._check, loop, context=contextvars.Context())

    def _check(self, loop: asyncio.AbstractEventLoop) -> None:
        if loop is not self._loop:
            return
        now, due = time.monotonic(), self._due
        self.checks += 1
        if now - due > CHECK_S / 2:
            self._busy_until = now + _BUSY_FOR_S
        if now - due > LATE_S and self._in_real_time:
            overlaps = (min(end, now) - max(start, due) for start, end in self._collections.copy())
            collecting_s = sum(overlap for overlap in overlaps if overlap > 0)
            self._link.record(LoopWasLate(now, due, collecting_s / (now - due)))
        if not self._stopped and self._has_requests():
            self._set_timer(loop, now)
            self._link.send_from_loop(now)
        else:
            self._loop = None
            self._link.stop_sending_from_loop()

    def _on_collection(self, phase: str) -> None:
        now = time.monotonic()
        if phase == "start":
            self._collecting_since = now
        elif self._collecting_since and now - self._collecting_since >= _LONG_COLLECTION_S:
            self._collections.append((self._collecting_since, now))
