"""A drain: the notice, the refusals, and the deadline for what still runs."""

import asyncio
import math
from collections.abc import Callable
from functools import partial

from inferpulse.events.bus import Bus
from inferpulse.events.catalogue import OUTCOME_KINDS
from inferpulse.events.event import Event
from inferpulse.events.kinds.node import NodeDraining
from inferpulse.node.availability import Availability
from inferpulse.node.traffic import OpenRequest

# A request that was cut is cancelled a second later. One that ignores even that is left behind.
ABANDON_AFTER_S = 1.25


class Drain:
    def __init__(
        self,
        bus: Bus,
        availability: Availability,
        open_requests: set[OpenRequest],
        in_flight: Callable[[], int],
        notice: float,
    ) -> None:
        self.active = False
        # Begun by a signal: the process is going to stop, so there is no resuming.
        self.final = False
        self.finished = 0
        self.cut = 0
        self._bus = bus
        self._availability = availability
        self._open = open_requests
        self._in_flight = in_flight
        self._notice = notice
        self._refuse_at = self._cut_at = math.inf
        self._was_cut: set[OpenRequest] = set()
        self._waiters: set[Callable[[], object]] = set()
        bus.consume(OUTCOME_KINDS, self._count)

    @property
    def refusing(self) -> bool:
        return self.active and self._bus.clock.monotonic() >= self._refuse_at

    def begin(self, timeout: float | None = None, *, final: bool = False) -> None:
        """Running requests get `timeout` after the notice. A second call can only shorten it."""
        with self._bus.lock:
            now, before = self._bus.clock.monotonic(), (self.active, self._cut_at)
            self.final |= final
            if not self.active:
                self.active, self.finished, self.cut = True, 0, 0
                self._refuse_at = now + self._notice
            if timeout is not None:
                self._cut_at = min(self._cut_at, max(now, self._refuse_at) + timeout)
            if (self.active, self._cut_at) != before:
                deadline = None if self._cut_at == math.inf else self._cut_at - now
                notice = max(self._refuse_at - now, 0.0)
                self._bus.publish(NodeDraining(self._in_flight(), notice, deadline), "node")
            self._availability.set("draining", True)
            self.tick(now)

    def hurry(self) -> None:
        """End the notice and cut what runs, now."""
        with self._bus.lock:
            self._refuse_at = min(self._refuse_at, self._bus.clock.monotonic())
            self.begin(0)

    def resume(self) -> bool:
        with self._bus.lock:
            if not self.final:
                self.active = False
                self._refuse_at = self._cut_at = math.inf
                self._was_cut.clear()
                self._availability.set("draining", False)
                self.tick(self._bus.clock.monotonic())
            return not self.final

    async def wait(self) -> None:
        """Until the node is idle, what was cut has been left behind, or the drain is resumed."""
        loop, over = asyncio.get_running_loop(), asyncio.Event()
        notify = partial(loop.call_soon_threadsafe, over.set)
        with self._bus.lock:
            self._waiters.add(notify)
            self.tick(self._bus.clock.monotonic())
        try:
            await over.wait()
        finally:
            with self._bus.lock:
                self._waiters.discard(notify)

    def tick(self, now: float) -> None:
        """The caller holds the lock."""
        if now >= self._cut_at:
            for request in self._open - self._was_cut:
                request.cut_off("drain_timeout")
            self._was_cut = set(self._open)
        idle = now >= self._refuse_at and not self._open
        if not self.active or idle or now >= self._cut_at + ABANDON_AFTER_S:
            waiters, self._waiters = self._waiters, set()
            for notify in waiters:
                notify()

    def _count(self, event: Event) -> None:
        if self.active and event.data["reason"] == "drain_timeout":
            self.cut += 1
        elif self.active and event.kind != "request_rejected":
            self.finished += 1
