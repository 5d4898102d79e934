"""What a worker knows of its node without the companion: health, capacity and exact totals."""

from typing import Any, NamedTuple, get_args

import msgspec
from msgspec.structs import asdict

from inferpulse.schema import codes
from inferpulse.schema.codes import OUTCOMES, Outcome, Resource
from inferpulse.schema.conditions import Health
from inferpulse.schema.engine import EngineFacts, Load
from inferpulse.schema.event import SCHEMA_VERSION
from inferpulse.version import __version__

_REASONS: dict[Outcome, tuple[str, ...]] = {
    "completed": get_args(codes.FinishReason),
    "failed": get_args(codes.FailReason),
    "cancelled": get_args(codes.CancelReason),
    "timed_out": get_args(codes.TimeoutReason),
    "rejected": get_args(codes.RejectReason),
}
# Every outcome and reason that a request can end with.
OUTCOME_REASONS = [
    (outcome, reason) for outcome, some in _REASONS.items() for reason in (*some, "none")
]


class RequestTotals(NamedTuple):
    received: int
    # By outcome and reason.
    ended: dict[tuple[Outcome, str], int]

    @property
    def in_flight(self) -> int:
        return self.received - sum(self.ended.values())

    @property
    def by_outcome(self) -> dict[str, int]:
        totals: dict[str, int] = dict.fromkeys(("received", *OUTCOMES), 0)
        totals["received"] = self.received
        for (outcome, _), count in self.ended.items():
            totals[outcome] += count
        return totals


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


class WorkerStatus(msgspec.Struct):
    instance: str
    pid: int
    in_flight: int
    hung: bool = False


class NodeStatus(msgspec.Struct):
    """The figures are the whole node's. The notices, checks and errors are this worker's own."""

    health: Health
    stopping: bool
    uptime_s: float
    capacity: Capacity
    admission: dict[str, Any]
    has_targets: bool
    totals: RequestTotals
    workers: list[WorkerStatus]
    engine: EngineFacts
    models: list[str]
    adapters: list[str]
    stages: list[str]
    load: Load
    has_reported_load: bool
    under_pressure: bool
    failed_checks: list[str]
    warnings: dict[str, str | None]
    fallbacks: dict[str, str | None]
    errors: dict[str, int]

    def as_state(self, name: str, node_id: str, time: float) -> dict[str, Any]:
        """Its part of `/pulse/state`."""
        health, load = self.health, self.load
        return {
            "v": SCHEMA_VERSION,
            "version": __version__,
            "instance": node_id,
            "time": time,
            "node": {
                "name": name,
                "id": node_id,
                "status": health.status,
                "reasons": list(health.reasons),
                "live": health.live,
                "stopping": self.stopping,
                "uptime_s": self.uptime_s,
                "failed_checks": self.failed_checks,
                "warnings": self.warnings,
                "fallbacks": self.fallbacks,
            },
            "capacity": self.capacity,
            "admission": self.admission,
            "in_flight": self.totals.in_flight,
            "totals": self.totals.by_outcome,
            "workers": self.workers,
            "engine": {
                **asdict(self.engine),
                "models": self.models,
                "adapters": self.adapters,
                "stages": self.stages,
                "running": load.running,
                "waiting": load.waiting,
            },
            "cache": {"usage_ratio": load.kv_usage, "under_pressure": self.under_pressure},
        }
