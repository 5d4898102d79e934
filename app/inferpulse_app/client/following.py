"""Follows every node's events across broken connections and restarts, and never hides a gap."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NoReturn

from inferpulse_app.client.errors import NodeError
from inferpulse_app.client.fleet import Fleet
from inferpulse_app.client.node import NodeClient
from inferpulse_app.client.replicas import Replica, none_answered
from inferpulse_app.client.stream import EventStream, Item
from inferpulse_app.exits import Exit
from inferpulse_app.records.schema import Gap, State, parse

FIRST_RETRY_S = 0.25
MAX_RETRY_S = 4.0
MAX_REMEMBERED_RUNS = 10_000
_RESTARTED = {"kind": "gap", "reason": "restarted", "lost": None}


@dataclass
class _Progress:
    """Of one address."""

    # The run that it last led to.
    node_id: str | None = None
    pause: float = FIRST_RETRY_S
    has_connected: bool = False
    failure_is_reported: bool = False


class EventFollower:
    def __init__(
        self,
        fleet: Fleet,
        filters: Mapping[str, str],
        replay: bool,
        on_item: Callable[[Item, Replica], None],
        on_status: Callable[[str], None],
    ) -> None:
        """Every address of `fleet` has been asked for its state."""
        self._fleet = fleet
        self._filters = filters
        self._replay = replay
        self._on_item = on_item
        self._on_status = on_status
        self._began = time.monotonic()
        self._at_start = {one.client: one for one in fleet.replicas()}
        # By node id, so that a node with several addresses is read once.
        self._streams = {
            one.state.value.instance: self._new_stream(one.state.value.time, replay=replay)
            for one in self._at_start.values()
            if one.state is not None
        }
        self._being_read: set[str] = set()
        self._has_connected = False
        self.has_seen_several = len(self._at_start) > 1

    async def run(self) -> NoReturn:
        """Ends only by raising. If no node is ever reached, none is waited for."""
        if not self._streams:
            raise none_answered(list(self._at_start.values()))
        await self._fleet.watch(self._follow, self._report_gone)

    async def _follow(self, client: NodeClient) -> None:
        progress = _Progress()
        found = self._at_start.get(client) or await self._fleet.identify(client)
        while True:
            failure = found.failure
            if found.state is not None:
                failure = await self._read(found, found.state.value, progress)
            if failure is not None:
                self._handle_failure(client, failure, progress)
            await asyncio.sleep(progress.pause)
            progress.pause = min(progress.pause * 2, MAX_RETRY_S)
            found = await self._fleet.identify(client)

    async def _read(self, found: Replica, state: State, progress: _Progress) -> NodeError | None:
        """Returns why the stream ended, or `None` if it is read at another address."""
        node_id, replicas = state.instance, self._fleet.replicas()
        earlier_id, progress.node_id = progress.node_id, node_id
        if node_id in self._being_read:
            return None
        replica = next((one for one in replicas if one.id == node_id), found)
        self.has_seen_several |= len(replicas) > 1
        if node_id not in self._streams:
            if earlier_id is not None:
                self._on_item(parse(_RESTARTED, Gap), replica)
            # It joined or restarted since we began, and has not waited for us.
            began_at = state.time - (time.monotonic() - self._began)
            self._streams[node_id] = self._new_stream(began_at, replay=True)
            if len(self._streams) > MAX_REMEMBERED_RUNS:
                del self._streams[next(i for i in self._streams if i not in self._being_read)]

        def on_connected() -> None:
            verb = "Reconnected to" if progress.has_connected else "Following"
            self._on_status(f"{verb} {self._name(replica)}.")
            self._has_connected = progress.has_connected = True
            progress.pause, progress.failure_is_reported = FIRST_RETRY_S, False

        self._being_read.add(node_id)
        try:
            stream = self._streams[node_id]
            await stream.read(found.client, on_connected, lambda item: self._on_item(item, replica))
        except NodeError as failure:
            return failure
        finally:
            self._being_read.discard(node_id)
        return NodeError(Exit.NO_NODE, found.address, "ended the stream.")

    def _handle_failure(self, client: NodeClient, failure: NodeError, progress: _Progress) -> None:
        shown = self._fleet.replica_of(client)
        replica = (shown or Replica(client, client.address)).failed(failure)
        if client in self._at_start:
            self._at_start[client] = replica
        if not self._has_connected and all(one.failure for one in self._at_start.values()):
            raise none_answered(list(self._at_start.values()))
        may_pass = failure.code in (Exit.NO_NODE, Exit.UNWELL) or self.has_seen_several
        if failure.code is Exit.USAGE or (shown is not None and not may_pass):
            raise none_answered([replica])
        if not progress.failure_is_reported and (shown is not None or progress.has_connected):
            progress.failure_is_reported = True
            then = "Reconnecting." if progress.has_connected else "Its events are missing for now."
            self._on_status(f"{self._name(replica)} {failure.why} {then}")

    def _report_gone(self, replica: Replica) -> None:
        if replica.client.address.ip is not None:
            self._on_status(f"{replica.title} is gone: the name no longer resolves to it.")

    def _new_stream(self, began_at: float, *, replay: bool) -> EventStream:
        return EventStream(self._filters, None if self._replay else began_at, replay=replay)

    def _name(self, replica: Replica) -> str:
        """One node's name is on each of its events, so its address is enough here."""
        return replica.title if self.has_seen_several else replica.address.label
