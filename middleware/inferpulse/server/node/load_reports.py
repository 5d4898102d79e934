"""The node's capacity in load balancers' formats: ORCA and HAProxy's agent check."""

import json

from inferpulse.schema.conditions import Health
from inferpulse.schema.engine import Load
from inferpulse.schema.status import Capacity


def orca_header(
    capacity: Capacity, load: Load, requests_per_s: float, errors_per_s: float, *, as_json: bool
) -> bytes:
    """The value of `endpoint-load-metrics`. What is unknown is left out: Envoy drops the whole
    report for one bad value."""
    standard = {
        # Envoy reads 0 as "not reported" and divides by this.
        "application_utilization": round(max(1 - capacity.headroom, 0.01), 4),
        "rps_fractional": round(requests_per_s, 3),
        "eps": round(errors_per_s, 3),
    }
    readings = {
        "headroom": capacity.headroom,
        "kv_cache_usage_perc": load.kv_usage,
        "num_requests_waiting": None if load.waiting is None else load.waiting + capacity.queued,
    }
    named = {name: round(value, 4) for name, value in readings.items() if value is not None}
    if as_json:
        return b"JSON " + json.dumps({**standard, "named_metrics": named}).encode()
    pairs = {**standard, **{f"named_metrics.{name}": value for name, value in named.items()}}
    return b"TEXT " + ", ".join(f"{name}={value}" for name, value in pairs.items()).encode()


def haproxy_reply(health: Health, capacity: Capacity) -> bytes:
    """One line for `agent-check`. HAProxy's state is sticky, so each reply sets all of it."""
    if health.ready:
        # A weight of 0 would drain the node, and saturation is not a reason to.
        return f"up ready {max(round(capacity.headroom * 100), 1)}%\n".encode()
    if health.status == "draining":
        return b"up drain\n"
    return f"ready down #{' '.join(health.reasons)}\n".encode()
