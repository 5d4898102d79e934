"""The node's own events, from its workers' conditions and status. Each comes once."""

import math

from inferpulse.companion.events.bus import Bus
from inferpulse.companion.restorable import Restorable
from inferpulse.config import Config
from inferpulse.schema.codes import Condition, PressureLevel, Source
from inferpulse.schema.conditions import assess
from inferpulse.schema.engine import EngineFacts
from inferpulse.schema.facts import DrainChanged, Stopped
from inferpulse.schema.kinds import node
from inferpulse.schema.kinds.diagnostic import DegradedOperationEntered, DegradedOperationExited
from inferpulse.schema.payload import Payload
from inferpulse.schema.status import Capacity

# Workers that get one signal each begin the drain, within this time of each other.
_SAME_DRAIN_S = 1.0
_LEVELS: tuple[tuple[PressureLevel, float, float], ...] = (
    # level, entered at, left below
    ("saturated", 0.99, 0.9),
    ("high", 0.8, 0.7),
)


class NodeEvents(Restorable):
    """It is called under the companion's lock."""

    SAVED = ("health", "has_started", "_has_stopped", "_degraded_at", "_drain", "_last", "_level")

    def __init__(self, bus: Bus, config: Config) -> None:
        self.health = assess({"starting"})
        self.has_started = self._has_stopped = False
        self._bus = bus
        self._escalations = config.unready_on, config.restart_on
        self._degraded_at = 0.0
        # The worker that told of the present drain, and its deadline.
        self._drain: tuple[str, float] | None = None
        self._last: dict[type[Payload], Payload] = {}
        self._level: PressureLevel = "normal"

    def note_start(self) -> bool:
        """Returns whether it is the first worker's."""
        is_first, self.has_started = not self.has_started, True
        return is_first

    def note_conditions(self, of_workers: list[list[Condition]], at: float | None = None) -> None:
        """A fault or a drain in any worker is the node's. It starts until one has started."""
        if not of_workers:
            return
        conditions: set[Condition] = {
            name for held in of_workers for name in held if name != "starting"
        }
        if all("starting" in held for held in of_workers):
            conditions.add("starting")
        if "draining" not in conditions:
            self._drain = None
        self._has_stopped &= "stopped" in conditions
        before, now = self.health, assess(conditions, *self._escalations)
        if now == before:
            return
        self.health, at = now, self._bus.clock.monotonic() if at is None else at
        if now.degrading and not before.degrading:
            self._degraded_at = at
            self._bus.publish(DegradedOperationEntered(now.degrading), "node", at=at)
        elif before.degrading and not now.degrading:
            self._bus.publish(DegradedOperationExited(at - self._degraded_at), "node", at=at)
        if now.status == "accepting":
            self._bus.publish(node.NodeAcceptingRequests(), "node", at=at)
        elif now.status == "degraded":
            self._bus.publish(node.NodeDegraded(list(now.reasons)), "node", at=at)
        elif now.status == "unavailable":
            self._bus.publish(node.NodeUnavailable(list(now.reasons)), "node", at=at)

    def note_drain(self, worker: str, drain: DrainChanged) -> None:
        """A drain's deadline can only come closer."""
        if self._drain is not None:
            told_by, cut_at = self._drain
            if not drain.cut_at < cut_at - (0 if told_by == worker else _SAME_DRAIN_S):
                return
        self._drain = worker, drain.cut_at
        deadline = None if drain.cut_at == math.inf else max(drain.cut_at - drain.at, 0.0)
        draining = node.NodeDraining(
            drain.in_flight, max(drain.refuse_at - drain.at, 0.0), deadline
        )
        self._bus.publish(draining, "node", at=drain.at)

    def note_stop(self, stop: Stopped) -> None:
        if not self._has_stopped:
            self._has_stopped = True
            self._bus.publish(node.NodeStopped(stop.finished, stop.cut), "node", at=stop.at)

    def report_capacity(self, capacity: Capacity, facts: EngineFacts) -> None:
        """Publishes the parts that have changed."""
        sessions = None
        if facts.kv_capacity_tokens is not None and facts.context_tokens:
            sessions = facts.kv_capacity_tokens // facts.context_tokens
        requests = node.RequestCapacityChanged(capacity.free_requests, capacity.max_concurrent)
        self._publish(requests, "node")
        self._publish(
            node.LaneCapacityChanged(capacity.free_batch_slots, facts.batch_slots), "engine"
        )
        self._publish(node.SessionCapacityChanged(capacity.free_sessions, sessions), "engine")
        level = pressure_level(self._level, capacity.usage_ratio or 0)
        if level != self._level:
            self._level = level
            moved = node.ResourcePressureChanged(level, capacity.limited_by, capacity.usage_ratio)
            self._bus.publish(moved, "node")

    def _publish(self, event: node.FreeCapacity, source: Source) -> None:
        if event != self._last.get(type(event), type(event)()):
            self._last[type(event)] = event
            self._bus.publish(event, source)


def pressure_level(before: PressureLevel, usage: float) -> PressureLevel:
    at_or_above = False
    for level, enter_at, leave_below in _LEVELS:
        at_or_above |= level == before
        if usage >= (leave_below if at_or_above else enter_at):
            return level
    return "normal"
