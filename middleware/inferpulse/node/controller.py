"""The node's parts, joined: conditions, admission, drain, stalls and capacity."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from inferpulse.admission.gate import Admission, Refusal, Ticket
from inferpulse.config import Config
from inferpulse.events.bus import Bus
from inferpulse.events.kinds.node import NodeStopped
from inferpulse.events.state import RequestTotals, State
from inferpulse.node.availability import Availability
from inferpulse.node.capacity import Capacity, CapacityEvents, measure
from inferpulse.node.conditions import Health
from inferpulse.node.drain import Drain
from inferpulse.node.engine import EngineFacts, EngineState, Load, combine, sum_known
from inferpulse.node.fault_conditions import FaultConditions
from inferpulse.node.peers import PeerEngine, Peers, Worker
from inferpulse.node.stall import StallTimer
from inferpulse.node.traffic import OpenRequest, StreamActivity

RATE_WINDOW_S = 10.0


class Node:
    def __init__(
        self, config: Config, bus: Bus, state: State, engine_has_work: Callable[[], bool]
    ) -> None:
        self.peers = Peers()
        self._state = state
        self.availability = Availability(bus, config.unready_on, config.restart_on)
        self.engine = EngineState(
            bus,
            self.availability,
            config.stall_timeout,
            config.export.steps_per_report,
            engine_has_work,
        )
        self.admission = Admission(
            config.max_concurrent,
            config.max_queue,
            config.max_kv_usage,
            lambda: self.engine.load().kv_usage,
            lambda waiting_since: self.peers.demand(waiting_since),
        )
        self._open: set[OpenRequest] = set()
        self.drain = Drain(
            bus,
            self.availability,
            self._open,
            self.books,
            lambda: self.peers.busy(),
            config.drain_notice,
        )
        self.requests_per_s = self.errors_per_s = 0.0
        self._bus = bus
        self.fault_watch = FaultConditions(bus, self.availability)
        self._capacity_events = CapacityEvents(bus)
        self._streams_timer = StallTimer(config.stall_timeout)
        self._ticked_at = bus.clock.monotonic()
        self._totals_at_tick = state.books().totals
        self._completed_at_tick = 0
        self.availability.on_change.append(self._on_health)

    @property
    def health(self) -> Health:
        return self.availability.health

    @property
    def open_requests(self) -> int:
        return len(self._open)

    def join(self, peers: Peers) -> None:
        with self._bus.lock:
            self.peers = peers
            self._totals_at_tick = self.books().totals  # the others' past is not a burst

    def books(self) -> RequestTotals:
        with self._bus.lock:
            return self.peers.books() or self._state.books()

    def workers(self) -> list[Worker]:
        with self._bus.lock:
            own = Worker(self._bus.instance, os.getpid(), self._state.books().in_flight)
            return sorted([own, *self.peers.workers()], key=lambda worker: worker.pid)

    def load(self) -> Load:
        """Of all the node's engines."""
        return combine([self.engine.load(), *(other.load for other in self.peers.engines())])

    def facts(self) -> EngineFacts:
        """With the sizes of all the node's engines."""
        own = self.engine.facts
        engines: list[EngineFacts | PeerEngine] = [own, *self.peers.engines()]
        return replace(
            own,
            batch_slots=sum_known(engine.batch_slots for engine in engines),
            kv_capacity_tokens=sum_known(engine.kv_capacity_tokens for engine in engines),
        )

    def refusal(self) -> Literal["draining", "unavailable"] | None:
        if self.drain.refusing:
            return "draining"
        return "unavailable" if self.availability.health.refuses_work else None

    def capacity(self) -> Capacity:
        with self._bus.lock:
            refusing = self.refusal() is not None
            return measure(self.health, refusing, self.admission, self.facts(), self.load())

    def open(self, request: OpenRequest, ticket: Ticket) -> bool:
        """Returns whether it was admitted, as it is when no limit or condition has a say."""
        with self._bus.lock:
            self._open.add(request)
            plain = not (
                self.admission.limited or self.drain.active or self.availability.health.refuses_work
            )
            if plain:
                self.admission.admit(ticket, self._bus.clock.monotonic())
            self.peers.requests_changed()
            return plain

    def admit(self, ticket: Ticket) -> Refusal | None:
        with self._bus.lock:
            refusal = self.admission.enter(ticket, self._bus.clock.monotonic())
            self.peers.requests_changed()
            return refusal

    def close(self, request: OpenRequest, ticket: Ticket, *, served: bool) -> None:
        with self._bus.lock:
            now = self._bus.clock.monotonic()
            self._open.discard(request)
            self.admission.leave(ticket, now, served=served)
            self.peers.requests_changed()
            if self.drain.active and not self._open:
                self.drain.tick(now)

    def stop(self) -> None:
        with self._bus.lock:
            if not self.availability.holds("stopped"):
                self.availability.set("stopped", True)
                if not self.drain.retiring:
                    counts = self.drain.counts if self.drain.active else ()
                    self._bus.publish(NodeStopped(*counts), "node")

    def tick(self, now: float) -> None:
        elapsed, self._ticked_at = now - self._ticked_at, now
        # Thousands of streams may be open, so they are asked without the lock.
        flows = {request.flow(elapsed) for request in list(self._open)}
        with self._bus.lock:
            self._watch_streams(now, flows)
            self._update_rates(elapsed)
            self.engine.tick(now)
            self.fault_watch.tick(now)
            self.reconsider(now)

    def reconsider(self, now: float) -> None:
        """Time has passed, or another worker has changed. The caller holds the lock."""
        if self.admission.queued:
            self.admission.admit_waiting(now)
            self.peers.requests_changed()
        self.drain.tick(now)

    def report_capacity(self) -> None:
        self._capacity_events.report(self.capacity(), self.facts())

    def _watch_streams(self, now: float, flows: set[StreamActivity]) -> None:
        waiting = StreamActivity.WAITING in flows and not self.engine.reports_steps
        waiting &= not self.availability.holds("engine_asleep")
        completed = self._state.books().totals["completed"]
        advanced = (
            StreamActivity.ADVANCED in flows or completed != self._completed_at_tick or not waiting
        )
        self._completed_at_tick = completed
        stalled = self._streams_timer.stalled(now, has_work=waiting, advanced=advanced)
        self.availability.set("streams_stalled", stalled)

    def _update_rates(self, elapsed: float) -> None:
        before, totals = self._totals_at_tick, self.books().totals
        self._totals_at_tick = totals
        if elapsed <= 0:
            return
        errors = sum(totals[name] - before[name] for name in ("failed", "timed_out"))
        ended = errors + sum(totals[name] - before[name] for name in ("completed", "cancelled"))
        weight = 1 - math.exp(-elapsed / RATE_WINDOW_S)
        self.requests_per_s += weight * (ended / elapsed - self.requests_per_s)
        self.errors_per_s += weight * (errors / elapsed - self.errors_per_s)

    def _on_health(self, health: Health) -> None:
        if health.refuses_work:
            for request in self._open:
                request.reconsider()
