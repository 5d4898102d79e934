"""A drain: the notice, the refusals, and the deadline for what still runs."""

import asyncio
import math
from collections.abc import Callable
from functools import partial
from threading import RLock

from inferpulse.common.clock import Clock
from inferpulse.schema.facts import DrainChanged, Retiring
from inferpulse.schema.status import RequestTotals
from inferpulse.server.link.link import Link
from inferpulse.server.node.availability import Availability
from inferpulse.server.node.traffic import OpenRequest
from inferpulse.server.node.work import Work

# A request that was cut is cancelled a second later. If it ignores that, the drain ends anyway.
ABANDON_AFTER_S = 1.25


class Drain:
    def __init__(
        self,
        link: Link,
        clock: Clock,
        lock: RLock,
        availability: Availability,
        work: Work,
        totals: Callable[[], RequestTotals],
        peers_busy: Callable[[], bool],
        notice: float,
    ) -> None:
        self.active = False
        # Begun by a signal: the process is going to stop, so there is no resuming.
        self.final = False
        # This worker stops while the node goes on, so nothing is refused or announced.
        self.retiring = False
        # Requests that are received from this time on are refused.
        self.refuse_at = math.inf
        self._link = link
        self._now = clock.monotonic
        self._lock = lock
        self._availability = availability
        self._work = work
        self._totals = totals
        self._peers_busy = peers_busy
        self._counts_before = self._counts_after = (0, 0)
        self._notice = notice
        self._cut_at = self._retired_at = math.inf
        self._was_cut: set[OpenRequest] = set()
        self._waiters: set[Callable[[], object]] = set()

    @property
    def stopping(self) -> bool:
        return self.final or self.retiring

    @property
    def deadlines(self) -> tuple[float, float]:
        """When refusing and cutting begin; never, with no drain."""
        with self._lock:
            return self.refuse_at, self._cut_at

    @property
    def counts(self) -> tuple[int, int]:
        """The node's requests that finished, and that were cut, during the last drain."""
        finished, cut = self._count_finished_and_cut() if self.active else self._counts_after
        return finished - self._counts_before[0], cut - self._counts_before[1]

    def remaining_work(self) -> list[str]:
        """The names of what this worker's drain waits for, less the tracked requests."""
        with self._lock:
            return self._work.names(self.refuse_at) if self.active else []

    def begin(self, timeout: float | None = None, *, final: bool = False) -> None:
        """Running requests get `timeout` after the notice. A second call can only shorten it."""
        with self._lock:
            now = self._now()
            self.final |= final
            refuse_at = self.refuse_at if self.active else now + self._notice
            cut_at = math.inf if timeout is None else max(now, refuse_at) + timeout
            self._run(refuse_at, min(self._cut_at, cut_at))

    def follow(self, refuse_at: float, cut_at: float) -> None:
        """Take on another worker's `deadlines`."""
        with self._lock:
            if refuse_at == math.inf:
                self.resume()
            elif self.final:
                self._run(min(self.refuse_at, refuse_at), min(self._cut_at, cut_at))
            else:
                self._run(refuse_at, cut_at)

    def retire(self, timeout: float | None) -> None:
        """Running requests get as long as in a drain."""
        with self._lock:
            self.retiring = True
            self._link.send(Retiring(self._now()))
            if timeout is not None:
                self._retired_at = self._now() + self._notice + timeout

    def cut_now(self) -> None:
        """End the notice and cut what runs, now."""
        with self._lock:
            self.refuse_at = min(self.refuse_at, self._now())
            self.begin(0)

    def resume(self) -> bool:
        with self._lock:
            if self.active and not self.final:
                self.active, self._counts_after = False, self._count_finished_and_cut()
                self.refuse_at = self._cut_at = math.inf
                self._was_cut.clear()
                self._availability.set("draining", False)
                self.tick()
            return not self.final

    async def wait(self) -> None:
        """Until the node is idle, what was cut is no longer waited for, or the drain is resumed."""
        loop, over = asyncio.get_running_loop(), asyncio.Event()
        notify = partial(loop.call_soon_threadsafe, over.set)
        with self._lock:
            self._waiters.add(notify)
            self.tick()
        try:
            await over.wait()
        finally:
            with self._lock:
                self._waiters.discard(notify)

    def tick(self) -> None:
        with self._lock:
            now = self._now()
            if now >= min(self._cut_at, self._retired_at):
                for request in self._work.tracked - self._was_cut:
                    request.cut_off("drain_timeout")
                self._was_cut = set(self._work.tracked)
            idle = now >= self.refuse_at and not (
                self._work.remains(self.refuse_at) or self._peers_busy()
            )
            if not self.active or idle or now >= self._cut_at + ABANDON_AFTER_S:
                waiters, self._waiters = self._waiters, set()
                for notify in waiters:
                    notify()

    def _run(self, refuse_at: float, cut_at: float) -> None:
        now, changed = self._now(), not self.active or cut_at != self._cut_at
        if not self.active:
            self.active, self._counts_before = True, self._count_finished_and_cut()
        self.refuse_at, self._cut_at = refuse_at, cut_at
        if changed:
            self._link.send(DrainChanged(now, self._totals().in_flight, refuse_at, cut_at))
        self._availability.set("draining", True)
        self.tick()

    def _count_finished_and_cut(self) -> tuple[int, int]:
        ended = self._totals().ended
        cut = ended.get(("timed_out", "drain_timeout"), 0)
        return sum(n for (outcome, _), n in ended.items() if outcome != "rejected") - cut, cut
