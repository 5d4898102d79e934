"""Works out which nodes stand behind some addresses, and what to call each."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from inferpulse_app.client.address import Address
from inferpulse_app.client.errors import NodeError, NodeUnreachable
from inferpulse_app.exits import CommandError
from inferpulse_app.records.labels import NodeLabels
from inferpulse_app.records.schema import Parsed, State

if TYPE_CHECKING:  # a command that reads files need not load aiohttp
    from inferpulse_app.client.node import NodeClient


class Replica(NamedTuple):
    """With neither `state` nor `failure`, it has not been heard from yet."""

    client: "NodeClient"
    # To show. It is as it was typed, unless that stands for several nodes.
    address: Address
    state: Parsed[State] | None = None
    failure: NodeError | None = None
    shares_name: bool = False

    @property
    def id(self) -> str | None:
        return None if self.state is None else self.state.value.instance

    @property
    def name(self) -> str | None:
        return self.client.name

    @property
    def is_down(self) -> bool:
        return isinstance(self.failure, NodeUnreachable)

    @property
    def label(self) -> str:
        """Enough to tell it from the others."""
        if self.name is None:
            return self.address.label
        return f"{self.name}@{self.address.label}" if self.shares_name else self.name

    @property
    def title(self) -> str:
        return self.address.label if self.name is None else f"{self.name} ({self.address.label})"

    @property
    def error(self) -> CommandError | None:
        failure = self.failure
        return failure and CommandError(failure.code, f"{self.title} {failure.why}")

    def failed(self, failure: NodeError) -> "Replica":
        return self._replace(state=None, failure=failure)

    def to_json(self) -> dict[str, Any]:
        error = self.error
        return {"url": self.address.url, "node": self.name, "error": error and error.message}


def distinct_replicas(by_url: Iterable[tuple[Address, Sequence[Replica]]]) -> list[Replica]:
    """One for each node, from each URL with what its addresses gave."""
    found: list[Replica] = []
    seen: set[str | None] = set()
    for typed, reached in by_url:
        kept = _without_other_family(reached)
        is_one_node = len({one.id or one.client for one in kept}) == 1
        for one in kept:
            if one.id is None or one.id not in seen:
                seen.add(one.id)
                with_ip = one.client.address._replace(url=one.client.address.url_with_ip)
                found.append(one._replace(address=typed if is_one_node else with_ip))
    names = Counter(one.name for one in found)
    return [one._replace(shares_name=names[one.name] > 1) for one in found]


def none_answered(replicas: Sequence[Replica]) -> CommandError:
    """One error that names them all."""
    errors = [one.error for one in replicas if one.error is not None]
    return CommandError(max(e.code for e in errors), " ".join(e.message for e in errors))


def labels_of(replicas: Sequence[Replica]) -> NodeLabels:
    by_id = {one.id: one.label for one in replicas if one.id is not None}
    return NodeLabels(by_id, several=len(replicas) > 1)


def _without_other_family(reached: Sequence[Replica]) -> list[Replica]:
    """A node may have an IPv4 and an IPv6 address, and listen on one. An address that is silent
    cannot say whose it is, so nodes are counted in the family that has the most answers."""
    ipv4 = [one for one in reached if ":" not in (one.client.address.ip or "")]
    ipv6 = [one for one in reached if one not in ipv4]
    counted, other = sorted((ipv4, ipv6), key=_rank_family, reverse=True)
    if len(other) > len(counted):
        return list(reached)
    known = {one.failure.why for one in counted if one.failure is not None}
    return counted + [
        one for one in other if one.id or (_was_reached(one) and _why(one) not in known)
    ]


def _rank_family(family: list[Replica]) -> tuple[int, int]:
    return sum(one.id is not None for one in family), sum(map(_was_reached, family))


def _was_reached(one: Replica) -> bool:
    return one.failure is not None and not one.is_down


def _why(one: Replica) -> str | None:
    return None if one.failure is None else one.failure.why
