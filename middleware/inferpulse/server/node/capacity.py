"""The one capacity figure, and what it is made of."""

from inferpulse.schema.codes import Resource
from inferpulse.schema.conditions import Health
from inferpulse.schema.engine import EngineFacts, Load
from inferpulse.schema.status import Capacity
from inferpulse.server.admission.gate import Gate

# A node that fails fast looks idle, and would attract traffic.
DEGRADED_SHARE = 0.25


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
