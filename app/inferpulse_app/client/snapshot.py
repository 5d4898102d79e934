"""A node's state and its notable requests, fetched together."""

from typing import Any, NamedTuple

from inferpulse_app.client.address import Address
from inferpulse_app.client.node import NodeClient, NodeError, NodeUnreachable
from inferpulse_app.exits import Exit
from inferpulse_app.records.overview import Overview, overview_of
from inferpulse_app.records.schema import READY, Parsed, RequestLists, State, lists_json

OVERVIEW_REQUESTS = 1000
_QUERIES: dict[str, dict[str, str]] = {
    "in_flight": {"outcome": "in_flight", "sort": "slowest"},
    "failed": {"outcome": "failed,timed_out"},
    # A client that gave up on a slow answer counts as cancelled.
    "slowest": {"outcome": "completed,cancelled", "sort": "slowest"},
    "rejected": {"outcome": "rejected"},
}


class NodeSnapshot(NamedTuple):
    address: Address
    state: Parsed[State] | None
    requests: RequestLists
    failure: NodeError | None = None

    @property
    def status(self) -> str:
        if self.state is not None:
            return self.state.value.node.status
        return "down" if isinstance(self.failure, NodeUnreachable) else "unknown"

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


async def recent_overview(node: NodeClient, limit: int, tenant: str | None) -> Overview | None:
    newest = await node.requests(limit=OVERVIEW_REQUESTS, tenant=tenant)
    return overview_of((timeline.value for timeline in reversed(newest)), limit)


async def notable_requests(node: NodeClient, limit: int, tenant: str | None) -> RequestLists:
    # One after the other, so that a busy node's event loop gets short pieces of work.
    lists = {
        name: await node.requests(limit=limit, tenant=tenant, **query)
        for name, query in _QUERIES.items()
    }
    # A request that ended between two of the queries is in both answers.
    ended = {one.value.id for name in lists if name != "in_flight" for one in lists[name]}
    lists["in_flight"] = [one for one in lists["in_flight"] if one.value.id not in ended]
    return lists


async def fetch_snapshot(node: NodeClient, limit: int, tenant: str | None) -> NodeSnapshot:
    try:
        return NodeSnapshot(
            node.address, await node.state(), await notable_requests(node, limit, tenant)
        )
    except NodeError as failure:
        return NodeSnapshot(node.address, None, {}, failure)
