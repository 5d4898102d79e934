"""Whether the fixed limits let a request start. Pure: no clock, lock or state."""

from typing import NamedTuple

import msgspec

from inferpulse.schema.admission import Rule
from inferpulse.server.admission.ticket import Refusal

MIN_KV_RELEASE = 4


class NodeStatus(msgspec.Struct, gc=False):
    # It has a certain fault, or has stopped.
    unavailable: bool
    # A drain refuses the requests that are received from this time on.
    draining_from: float


class Limits(NamedTuple):
    max_concurrent: int | None = None
    max_queue: int = 0
    max_kv_usage: float | None = None
    limits_a_tenant: bool = False
    # There is no `queue_timeout` to answer a request that others keep passing.
    refuses_starved: bool = False
    # Whose `max_concurrent` it is: the operator's, or the engine's `max_requests`.
    concurrency_rule: str = "max_concurrent"

    @property
    def any(self) -> bool:
        return bool(self.max_concurrent or self.max_kv_usage is not None or self.limits_a_tenant)


class Demand(NamedTuple):
    active: int = 0
    queued: int = 0
    # Workers whose first waiting request goes before the one asked about.
    earlier: int = 0


class Occupancy(NamedTuple):
    own: Demand = Demand()
    peers: Demand = Demand()
    kv_usage: float | None = None


def refusal_for(received_at: float, status: NodeStatus) -> Refusal | None:
    """Why the node would refuse a request of that time, however much room it has."""
    if received_at >= status.draining_from:
        return "draining"
    return "unavailable" if status.unavailable else None


def find_shortage(limits: Limits, occupancy: Occupancy) -> Rule | None:
    """What keeps this worker's next request from starting now."""
    own, peers, kv_usage = occupancy
    # A slot is left for each worker whose request goes first, and no more: it may be hung.
    taken = own.active + peers.active + peers.earlier
    if limits.max_concurrent is not None and taken >= limits.max_concurrent:
        return Rule(limits.concurrency_rule, own.active + peers.active, limits.max_concurrent)
    # With nothing running, a high reading is stale, and no request would come to refresh it.
    if limits.max_kv_usage is not None and own.active and (kv_usage or 0) >= limits.max_kv_usage:
        return Rule("max_kv_usage", kv_usage or 0, limits.max_kv_usage)
    return None


def kv_release_size(limits: Limits, occupancy: Occupancy) -> int:
    """How many requests that waited for KV room may start on one reading, which shows none of them.

    It is half of what would fit if each took as much as those that are running."""
    active, usage = occupancy.own.active, occupancy.kv_usage
    if limits.max_kv_usage is None or usage is None:
        return MIN_KV_RELEASE
    fitting = active * (limits.max_kv_usage - usage) / max(usage, limits.max_kv_usage / 3)
    return max(int(fitting / 2), MIN_KV_RELEASE)
