"""Builds a node's gate from its settings, and wakes it when the engine has news."""

from collections.abc import Callable, Mapping
from threading import RLock
from typing import Protocol

from inferpulse.config import Config
from inferpulse.schema.tenants import Targets, Tenant
from inferpulse.server.admission.adaptive.control import AdaptiveControl
from inferpulse.server.admission.adaptive.signal import EngineFacts
from inferpulse.server.admission.gate import EngineLimits, Gate
from inferpulse.server.admission.peers import GatePeers
from inferpulse.server.admission.policy import Limits, NodeStatus
from inferpulse.server.admission.queue import FairQueue
from inferpulse.server.admission.request_policy import PolicyTable
from inferpulse.server.admission.sizes import SizeEstimates
from inferpulse.server.node.engine import EngineState
from inferpulse.server.requests.open_requests import OpenRequests

ADAPTIVE_QUEUE = 10_000


class GatedEngine(EngineLimits, EngineFacts, Protocol):
    """All that admission asks of an engine, real or simulated."""


def build_policy_table(config: Config, tenants: Mapping[str, Tenant]) -> PolicyTable:
    has_tenants = config.tenant_from is not None or config.gateway is not None
    targets = Targets(config.first_token_target, config.token_time_target)
    return PolicyTable(tenants, targets, has_tenants=has_tenants)


def queue_timeout_s(config: Config) -> float | None:
    """Without adaptive admission the request would wait in the engine, for as long as it takes."""
    is_unset = config.admission == "adaptive" and "queue_timeout" not in config.model_fields_set
    return None if is_unset else config.queue_timeout


def build_gate(
    config: Config,
    policies: PolicyTable,
    status: Callable[[], NodeStatus],
    engine: GatedEngine,
    peers: GatePeers,
    now: Callable[[], float],
    lock: RLock,
    on_error: Callable[[str, Exception], None],
) -> Gate:
    def build_adaptive(sizes: SizeEstimates, queue: FairQueue) -> AdaptiveControl:
        return AdaptiveControl(engine, peers.bands, sizes, queue, on_error)

    is_adaptive, has_queue = config.admission == "adaptive", "max_queue" in config.model_fields_set
    limits = Limits(
        config.max_concurrent,
        ADAPTIVE_QUEUE if is_adaptive and not has_queue else config.max_queue,
        config.max_kv_usage,
        policies.limits_a_tenant,
        refuses_starved=queue_timeout_s(config) is None,
    )
    return Gate(limits, status, engine, peers, now, lock, build_adaptive if is_adaptive else None)


def wake_on_engine_news(gate: Gate, engine: EngineState, requests: OpenRequests) -> None:
    """The fixed limits can wait for the next tick."""
    if gate.adaptive is not None:
        engine.on_step(gate.admit_waiting)
        requests.reports.on_first_token.append(gate.admit_waiting)
