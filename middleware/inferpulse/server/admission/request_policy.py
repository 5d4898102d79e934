"""How admission treats a request: its priority, its tenant's share, and its targets."""

import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from inferpulse.schema.tenants import (
    EVERYBODY_ELSE,
    MAX_TENANTS,
    NO_TARGETS,
    PRIORITIES,
    Priority,
    Targets,
    Tenant,
)

PriorityOrder = Literal["lower_first", "higher_first"]
# A band is a priority's place in `PRIORITIES`.
HIGH, NORMAL, LOW = BANDS = range(len(PRIORITIES))

# Shares are numbered, so that workers can count them in shared memory. Each listed tenant has one,
# and all others together have `REST`. Names that are not listed divide that among further numbers.
REST = MAX_TENANTS
NEW_NAMES = REST + 1
SHARES = 1024

_WHOLE_NUMBER = re.compile(r"[+-]?\d{1,18}", re.ASCII)


class Share(NamedTuple):
    number: int = REST
    band: int = NORMAL
    weight: float = 1.0
    max_concurrent: int | None = None


class RequestPolicy(NamedTuple):
    # A lower one goes first: the band, and then the request's own priority.
    level: tuple[int, int] = (NORMAL, 0)
    share: Share = Share()
    # For a name that is not listed.
    unlisted: str | None = None
    targets: Targets = NO_TARGETS

    @property
    def priority(self) -> Priority:
        return PRIORITIES[self.level[0]]


class GatewayHeaders(NamedTuple):
    """What a gateway that the operator trusts says of a request."""

    tenant: str | None = None
    objective: str | None = None
    targets: Targets = NO_TARGETS


class PolicyTable:
    def __init__(
        self, tenants: Mapping[str, Tenant], targets: Targets, *, has_tenants: bool
    ) -> None:
        """`targets` are the node's. With no tenants, nothing caps a request's priority."""
        self._caps_priority = has_tenants or bool(tenants)
        numbers = _share_numbers(tenants.keys() - {EVERYBODY_ELSE})
        self._listed = {name: _policy_of(tenants[name], n, targets) for n, name in numbers.items()}
        self._rest = _policy_of(tenants.get(EVERYBODY_ELSE, Tenant()), REST, targets)
        every = [self._rest, *self._listed.values()]
        self.limits_a_tenant = any(policy.share.max_concurrent for policy in every)
        self.has_targets = any(policy.targets != NO_TARGETS for policy in every)

    def policy_for(
        self, tenant: str | None, gateway: GatewayHeaders | None = None, own: int | None = None
    ) -> RequestPolicy:
        """`own` is the request's own priority, where a lower number goes first."""
        if (policy := self._listed.get(tenant or "")) is None:
            policy = self._rest if tenant is None else self._rest._replace(unlisted=tenant)
        if gateway is not None:
            policy = self._with_gateway(policy, gateway)
        if own and own > 0:
            return policy._replace(level=(LOW, own))
        if own and not self._caps_priority:
            return policy._replace(level=(HIGH, own))
        return policy

    def _with_gateway(self, policy: RequestPolicy, gateway: GatewayHeaders) -> RequestPolicy:
        """llm-d passes on whatever objective a client names, so only a listed one is believed."""
        entry = self._listed.get(gateway.objective or "", policy)
        band, targets = entry.level[0], entry.targets
        given = gateway.targets
        targets = Targets(given[0] or targets[0], given[1] or targets[1])
        return policy._replace(level=(band, 0), targets=targets)


def own_priority(header: bytes | None, in_body: object, order: PriorityOrder | None) -> int | None:
    """As the engine will read it, but with a lower number always going first."""
    if order is None:
        return None
    for text in (header and header.decode("latin-1"), str(in_body)):
        if text and _WHOLE_NUMBER.fullmatch(text := text.strip().removesuffix(".0")):
            return int(text) if order == "lower_first" else -int(text)
    return None


def share_of_name(name: str | None) -> int:
    """Two names can have the same one, and then share it."""
    return NEW_NAMES + 1 + zlib.crc32((name or "").encode()) % (SHARES - NEW_NAMES - 1)


def _share_numbers(names: Iterable[str]) -> dict[int, str]:
    """The same in every worker. Adding a tenant seldom changes another's."""
    taken: dict[int, str] = {}
    for name in sorted(names):
        number = zlib.crc32(name.encode()) % REST
        while number in taken:
            number = (number + 1) % REST
        taken[number] = name
    return taken


def _policy_of(tenant: Tenant, number: int, node: Targets) -> RequestPolicy:
    band = PRIORITIES.index(tenant.priority)
    targets = Targets(tenant.first_token_target or node[0], tenant.token_time_target or node[1])
    return RequestPolicy(
        (band, 0), Share(number, band, tenant.weight, tenant.max_concurrent), None, targets
    )
