"""The one capacity figure, and what it is made of."""

import msgspec

from inferpulse.admission.gate import Gate
from inferpulse.events.bus import Bus
from inferpulse.events.codes import PressureLevel, Resource, Source
from inferpulse.events.kinds import node
from inferpulse.events.payload import Payload
from inferpulse.node.conditions import Health
from inferpulse.node.engine import Load
from inferpulse.requests.engine_info import EngineFacts

# A node that fails fast looks idle, and would attract traffic.
DEGRADED_SHARE = 0.25
_LEVELS: tuple[tuple[PressureLevel, float, float], ...] = (
    # level, entered at, left below
    ("saturated", 0.99, 0.9),
    ("high", 0.8, 0.7),
)


class Capacity(msgspec.Struct, frozen=True):
    """`headroom` is the free share of the scarcest known resource: a quarter of that when the
    node is degraded, and 0 when it is not ready. With no limit known it is 1."""

    headroom: float
    limited_by: Resource | None
    usage_ratio: float | None
    free_requests: int | None
    free_batch_slots: int | None
    free_kv_tokens: int | None
    free_sessions: int | None
    max_concurrent: int | None
    queued: int


def measure(health: Health, gate: Gate, facts: EngineFacts, load: Load) -> Capacity:
    usage: dict[Resource, float] = {}
    free_slots = free_tokens = free_sessions = None
    demand, limit = gate.demand(), gate.limits.max_concurrent
    if limit is not None:
        usage["requests"] = demand.active / limit
    if (room := gate.adaptive_room()) is not None:
        usage["requests"] = max(usage.get("requests", 0), room.usage_ratio)
    if facts.batch_slots and load.running is not None:
        free_slots = max(facts.batch_slots - load.running, 0)
        usage["batch_slots"] = load.running / facts.batch_slots
    if load.kv_usage is not None:
        usage["kv_cache"] = load.kv_usage
        if facts.kv_capacity_tokens is not None:
            free_tokens = int(facts.kv_capacity_tokens * (1 - load.kv_usage))
            free_sessions = free_tokens // facts.context_tokens if facts.context_tokens else None
    scarcest = max(usage, key=usage.__getitem__, default=None)
    used = None if scarcest is None else min(usage[scarcest], 1.0)
    share = 1.0 if health.status == "accepting" else DEGRADED_SHARE if health.ready else 0.0
    return Capacity(
        headroom=round(share * (1 - (used or 0)), 4),
        limited_by=scarcest,
        usage_ratio=used,
        free_requests=gate.free_slots(),
        free_batch_slots=free_slots,
        free_kv_tokens=free_tokens,
        free_sessions=free_sessions,
        max_concurrent=limit,
        queued=demand.queued,
    )


def pressure_level(before: PressureLevel, usage: float) -> PressureLevel:
    at_or_above = False
    for level, enter_at, leave_below in _LEVELS:
        at_or_above |= level == before
        if usage >= (leave_below if at_or_above else enter_at):
            return level
    return "normal"


class CapacityEvents:
    """Publishes the parts that changed since the last call."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._last: dict[type[Payload], Payload] = {}
        self._level: PressureLevel = "normal"

    def report(self, capacity: Capacity, facts: EngineFacts) -> None:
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
