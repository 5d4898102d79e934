"""Builds a node's gate from its settings, and wakes it when the engine has news."""

from collections.abc import Callable
from threading import RLock

from inferpulse.config import Config
from inferpulse.schema.tenants import Targets
from inferpulse.server.admission.adaptive.control import AdaptiveControl
from inferpulse.server.admission.gate import Gate
from inferpulse.server.admission.policy import Limits, NodeStatus
from inferpulse.server.admission.request_policy import PolicyTable
from inferpulse.server.node.engine import EngineState
from inferpulse.server.node.peers import Peers
from inferpulse.server.requests.open_requests import OpenRequests

ADAPTIVE_QUEUE = 1024


def build_policy_table(config: Config) -> PolicyTable:
    has_tenants = config.tenant_from is not None or config.gateway is not None
    targets = Targets(config.first_token_target, config.token_time_target)
    return PolicyTable(config.tenants, targets, has_tenants=has_tenants)


def build_gate(
    config: Config,
    policies: PolicyTable,
    status: Callable[[], NodeStatus],
    engine: EngineState,
    peers: Peers,
    now: Callable[[], float],
    lock: RLock,
    on_error: Callable[[str, Exception], None],
) -> Gate:
    adaptive, max_queue = None, config.max_queue
    if config.admission == "adaptive":
        adaptive = AdaptiveControl(
            engine, lambda: engine.step_models, peers.bands, policies.highest_band, on_error
        )
        max_queue = max_queue if "max_queue" in config.model_fields_set else ADAPTIVE_QUEUE
    limits = Limits(
        config.max_concurrent,
        max_queue,
        config.max_kv_usage,
        policies.limits_a_tenant,
        refuses_starved=config.queue_timeout is None,
    )
    return Gate(limits, status, engine, peers, now, lock, adaptive)


def wake_on_engine_news(gate: Gate, engine: EngineState, requests: OpenRequests) -> None:
    """The fixed limits can wait for the next tick."""
    if gate.adaptive is not None:
        engine.on_step(gate.admit_waiting)
        requests.reports.on_first_token.append(gate.admit_waiting)
