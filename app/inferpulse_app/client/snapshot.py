"""A node's state and its notable requests, for `top`."""

from typing import Any, NamedTuple

from inferpulse.companion.store.query.selection import Selection
from inferpulse.schema.timeline import IN_FLIGHT
from inferpulse_app.client.errors import NodeError
from inferpulse_app.client.replicas import Replica
from inferpulse_app.exits import Exit
from inferpulse_app.records.request_lists import ENDED_LISTS, RequestLists, fetch_lists
from inferpulse_app.records.schema import READY, State


class NodeSnapshot(NamedTuple):
    replica: Replica
    requests: RequestLists
    # What the lists had to leave out.
    problems: tuple[str, ...] = ()
    # The state of the round before, which rates need.
    earlier: State | None = None

    @property
    def state(self) -> State | None:
        return None if self.replica.state is None else self.replica.state.value

    @property
    def status(self) -> str:
        if self.state is not None:
            return self.state.node.status
        return "down" if self.replica.is_down else "unknown"

    @property
    def code(self) -> Exit:
        if self.replica.failure is not None:
            return self.replica.failure.code
        return Exit.OK if self.status in READY else Exit.UNWELL

    def to_json(self) -> dict[str, Any]:
        state = self.replica.state
        return {
            **self.replica.to_json(),
            "status": self.status,
            "state": state and state.raw,
            "requests": None if state is None else self.requests,
        }


async def fetch_snapshot(replica: Replica, limit: int, tenant: str | None) -> NodeSnapshot:
    if replica.state is None:
        return NodeSnapshot(replica, {})
    client, wanted = replica.client, Selection(tenant=tenant)
    try:
        lists = await fetch_lists(client.requests, (IN_FLIGHT, *ENDED_LISTS), wanted, limit)
    except NodeError as failure:
        return NodeSnapshot(replica.failed(failure), {})
    return NodeSnapshot(replica, lists, tuple(client.problems))
