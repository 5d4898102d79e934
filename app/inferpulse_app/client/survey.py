"""What is asked of a node to see how it is doing, and which requests deserve a look."""

from typing import Any, NamedTuple

from inferpulse_app.client.address import Address
from inferpulse_app.client.node import NoAnswer, NodeClient, NodeFailure
from inferpulse_app.exits import Exit
from inferpulse_app.records.shapes import READY, Parsed, RequestLists, State, lists_json

_QUERIES: dict[str, dict[str, str]] = {
    "in_flight": {"outcome": "in_flight", "sort": "slowest"},
    "failed": {"outcome": "failed,timed_out"},
    # A client that gave up on a slow answer counts as cancelled.
    "slowest": {"outcome": "completed,cancelled", "sort": "slowest"},
    "rejected": {"outcome": "rejected"},
}


class Survey(NamedTuple):
    address: Address
    state: Parsed[State] | None
    requests: RequestLists
    failure: NodeFailure | None = None

    @property
    def status(self) -> str:
        if self.state is not None:
            return self.state.value.node.status
        return "down" if isinstance(self.failure, NoAnswer) else "unknown"

    @property
    def code(self) -> Exit:
        if self.failure is not None:
            return self.failure.code
        return Exit.OK if self.status in READY else Exit.UNWELL

    def to_json(self) -> dict[str, Any]:
        return {
            "url": self.address.url,
            "status": self.status,
            "error": self.failure and self.failure.message,
            "state": self.state and self.state.raw,
            "requests": None if self.state is None else lists_json(self.requests),
        }


async def notable_requests(node: NodeClient, limit: int) -> RequestLists:
    # One after the other, so that a busy node's event loop gets short pieces of work.
    return {name: await node.requests(limit=limit, **query) for name, query in _QUERIES.items()}


async def survey(node: NodeClient, limit: int) -> Survey:
    try:
        return Survey(node.address, await node.state(), await notable_requests(node, limit))
    except NodeFailure as failure:
        return Survey(node.address, None, {}, failure)
