"""What a client's headers say of its tenant and priority: usable values, and never its API key."""

import math
from collections.abc import Iterator

from fuzz.targets import take_header, with_header
from inferpulse.schema.tenants import NO_TARGETS, Tenant
from inferpulse.schema.text import clean_text
from inferpulse.server.admission.callers import Callers
from inferpulse.server.admission.gateway import read_gateway_headers
from inferpulse.server.admission.request_policy import (
    BANDS,
    SHARES,
    PolicyTable,
    own_priority,
    share_of_name,
)

MAX_INPUT_BYTES = 512
_TENANTS = {"chat": Tenant(priority="high", first_token_target=0.5)}
_POLICIES = PolicyTable(_TENANTS, NO_TARGETS, has_tenants=True)
_BY_NAME = [Callers(source, "secret") for source in ("header:x-team", "baggage:team")]
_BY_KEY = Callers("api_key", "secret")
_BY_KEY.list_tenants(_TENANTS)
_SENT = (
    b"x-team: chat\nx-team: caf\xc3\xa9\nx-priority: -3",
    b"baggage: a=1;b, team=a%20b%ff\nbaggage: c",
    b"authorization: Bearer sk-1\nx-api-key: sk-2\napi-key: sk-3",
    b"x-llm-d-inference-fairness-id: chat\nx-llm-d-inference-objective: -1",
    b"x-gateway-inference-objective: Sheddable\nx-slo-ttft-ms: 1e3\nx-llm-d-slo-tpot-ms: 1e-320",
)


def seeds() -> Iterator[bytes]:
    return map(with_header, (*_SENT, b"\n".join(_SENT)))


def check(data: bytes) -> None:
    headers = [line.partition(b": ")[::2] for line in take_header(data)[1].split(b"\n")]
    scope, gateway = {"headers": headers}, read_gateway_headers(headers)
    if (hashed := _BY_KEY.tenant_of(scope)) is not None:
        assert len(bytes.fromhex(hashed.removeprefix("key-"))) == 6, hashed
    own = own_priority(dict(headers).get(b"x-priority"), None, "lower_first")
    for tenant in (gateway.tenant, *(callers.tenant_of(scope) for callers in _BY_NAME)):
        assert tenant == clean_text(tenant)
        assert 0 <= share_of_name(tenant) < SHARES
        policy = _POLICIES.policy_for(tenant, gateway, own)
        assert policy.level[0] in BANDS
        assert all(target is None or 0 < target < math.inf for target in policy.targets), policy
        # With tenants, a request may lower its own priority but not raise it.
        assert policy.level >= _POLICIES.policy_for(tenant, gateway).level
