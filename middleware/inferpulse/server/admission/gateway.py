"""Reads the headers that llm-d's gateway sets, under their present names and their older ones."""

import math
from collections.abc import Iterable

from inferpulse.schema.tenants import Targets
from inferpulse.server.admission.callers import tenant_name
from inferpulse.server.admission.request_policy import GatewayHeaders

_DROPPED_REASONS = {
    "overloaded": b"rejected-saturated",
    "kv_pressure": b"rejected-saturated",
    "queue_timeout": b"rejected-ttl-expired",
}
_TENANT = b"x-llm-d-inference-fairness-id", b"x-gateway-inference-fairness-id"
_OBJECTIVE = b"x-llm-d-inference-objective", b"x-gateway-inference-objective"
_FIRST_TOKEN = b"x-llm-d-slo-ttft-ms", b"x-slo-ttft-ms"
_TOKEN_TIME = b"x-llm-d-slo-tpot-ms", b"x-slo-tpot-ms"


def read_gateway_headers(headers: Iterable[tuple[bytes, bytes]]) -> GatewayHeaders:
    """Of a repeated header the last counts, which is the gateway's if it appends its own."""
    found = dict(headers)

    def text(names: tuple[bytes, bytes]) -> str | None:
        return tenant_name(found.get(names[0]) or found.get(names[1]))

    targets = Targets(_seconds(text(_FIRST_TOKEN)), _seconds(text(_TOKEN_TIME)))
    return GatewayHeaders(text(_TENANT), text(_OBJECTIVE), targets)


def dropped_reason(code: str) -> list[tuple[bytes, bytes]]:
    """The header with which llm-d says why it refused a request, for a refusal of ours."""
    reason = _DROPPED_REASONS.get(code)
    return [] if reason is None else [(b"x-llm-d-request-dropped-reason", reason)]


def _seconds(milliseconds: str | None) -> float | None:
    """A bad value is no target, so that the tenant's applies."""
    try:
        value = float(milliseconds or "")
    except ValueError:
        return None
    return value / 1000 if 0 < value < math.inf else None
