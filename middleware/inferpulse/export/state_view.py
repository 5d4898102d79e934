"""The sections of `/pulse/state`. The caller holds the bus's lock."""

from dataclasses import asdict
from typing import Any

from inferpulse.devices.hardware import Hardware
from inferpulse.events.state import State
from inferpulse.node.controller import Node


def describe_node(node: Node, state: State, uptime_s: float) -> dict[str, Any]:
    health, engine, load, books = node.health, node.engine, node.load(), node.books()
    return {
        "node": {
            "status": health.status,
            "reasons": list(health.reasons),
            "live": health.live,
            "uptime_s": uptime_s,
            "failed_checks": node.availability.subjects("check_failed"),
            "warnings": dict(state.warnings),
            "fallbacks": dict(state.fallbacks),
        },
        "capacity": node.capacity(),
        "in_flight": books.in_flight,
        "totals": books.totals,
        "workers": node.workers(),
        "engine": {
            **asdict(node.facts()),
            "models": engine.models,
            "adapters": engine.adapters,
            "stages": engine.stages_now,
            "running": load.running,
            "waiting": load.waiting,
            "cpu_fallback": state.cpu_fallback,
        },
    }


def known_cache_counts(node: Node, state: State, engine_seen: bool) -> dict[str, int | None]:
    """A count that no hook feeds is unknown, not zero."""
    engine = node.engine
    fed = dict.fromkeys(("evicted_blocks", "resets"), engine.facts.hooks == "scheduler")
    fed["preemptions"] = engine_seen or engine.steps > 0
    return {name: n if n or fed.get(name, True) else None for name, n in state.cache.items()}


def describe_cache(node: Node, counts: dict[str, int | None]) -> dict[str, Any]:
    return {
        "usage_ratio": node.load().kv_usage,
        "under_pressure": node.engine.under_pressure,
        **counts,
    }


def describe_hardware(hardware: Hardware) -> dict[str, Any]:
    host = hardware.host.last
    return {
        "devices": [device.describe() for device in hardware.gpus.devices],
        "energy_per_output_token_joules": hardware.energy_per_token,
        "host": {"memory_used_bytes": host.used_bytes, "memory_total_bytes": host.total_bytes},
    }
