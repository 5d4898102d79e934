"""The node's parts, joined: conditions, admission, drain, stalls and capacity."""

import math
from collections.abc import Callable
from typing import Literal

from inferpulse.config import Config
from inferpulse.events.bus import Bus
from inferpulse.events.kinds.node import NodeStopped
from inferpulse.events.state import State
from inferpulse.node.admission import Admission, Ticket
from inferpulse.node.availability import Availability
from inferpulse.node.capacity import Capacity, CapacityEvents, measure
from inferpulse.node.conditions import Health
from inferpulse.node.drain import Drain
from inferpulse.node.engine import EngineState
from inferpulse.node.fault_watch import FaultWatch
from inferpulse.node.stall import StallTimer
from inferpulse.node.traffic import Flow, OpenRequest

RATE_WINDOW_S = 10.0


class Node:
    def __init__(
        self, config: Config, bus: Bus, state: State, engine_has_work: Callable[[], bool]
    ) -> None:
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
        )
        self._open: set[OpenRequest] = set()
        self.drain = Drain(
            bus, self.availability, self._open, lambda: state.in_flight, config.drain_notice
        )
        self.requests_per_s = self.errors_per_s = 0.0
        self._bus = bus
        self._totals = state.totals
        self.fault_watch = FaultWatch(bus, self.availability)
        self._capacity_events = CapacityEvents(bus)
        self._streams_timer = StallTimer(config.stall_timeout)
        self._ticked_at = bus.clock.monotonic()
        self._totals_at_tick = dict(state.totals)
        self.availability.on_change.append(self._on_health)

    @property
    def health(self) -> Health:
        return self.availability.health

    def refusal(self) -> Literal["draining", "unavailable"] | None:
        if self.drain.refusing:
            return "draining"
        return "unavailable" if self.availability.health.refuses_work else None

    def capacity(self) -> Capacity:
        with self._bus.lock:
            refusing = self.refusal() is not None
            return measure(
                self.health, refusing, self.admission, self.engine.facts, self.engine.load()
            )

    def open(self, request: OpenRequest) -> None:
        with self._bus.lock:
            self._open.add(request)

    def close(self, request: OpenRequest, ticket: Ticket, *, served: bool) -> None:
        with self._bus.lock:
            now = self._bus.clock.monotonic()
            self._open.discard(request)
            self.admission.leave(ticket, now, served=served)
            if self.drain.active and not self._open:
                self.drain.tick(now)

    def stop(self) -> None:
        with self._bus.lock:
            if not self.availability.holds("stopped"):
                self.availability.set("stopped", True)
                counts = (self.drain.finished, self.drain.cut) if self.drain.active else ()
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
            self.admission.admit_waiting(now)
            self.drain.tick(now)

    def report_capacity(self) -> None:
        self._capacity_events.report(self.capacity(), self.engine.facts)

    def _watch_streams(self, now: float, flows: set[Flow]) -> None:
        waiting = Flow.WAITING in flows and not self.engine.reports_steps
        waiting &= not self.availability.holds("engine_asleep")
        completed = self._totals["completed"] != self._totals_at_tick["completed"]
        advanced = Flow.ADVANCED in flows or completed or not waiting
        stalled = self._streams_timer.stalled(now, has_work=waiting, advanced=advanced)
        self.availability.set("streams_stalled", stalled)

    def _update_rates(self, elapsed: float) -> None:
        before, self._totals_at_tick = self._totals_at_tick, dict(self._totals)
        if elapsed <= 0:
            return
        errors = sum(self._totals[name] - before[name] for name in ("failed", "timed_out"))
        ended = errors + sum(
            self._totals[name] - before[name] for name in ("completed", "cancelled")
        )
        weight = 1 - math.exp(-elapsed / RATE_WINDOW_S)
        self.requests_per_s += weight * (ended / elapsed - self.requests_per_s)
        self.errors_per_s += weight * (errors / elapsed - self.errors_per_s)

    def _on_health(self, health: Health) -> None:
        if health.refuses_work:
            for request in self._open:
                request.reconsider()
