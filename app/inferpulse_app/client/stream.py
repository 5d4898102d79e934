"""Follows a node's events across broken connections and restarts, and never hides a gap."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import NoReturn

import aiohttp

from inferpulse.asgi.event_stream import KEEP_ALIVE_S
from inferpulse_app.client.node import TIMEOUT_S, NodeClient, NodeError
from inferpulse_app.exits import Exit
from inferpulse_app.records.schema import Event, Gap, Parsed, parse

FIRST_RETRY_S = 0.25
MAX_RETRY_S = 4.0
MAX_FRAME_BYTES = 2**20
_TIMEOUT = aiohttp.ClientTimeout(connect=TIMEOUT_S, sock_read=3 * KEEP_ALIVE_S)
_RESTARTED = {"kind": "gap", "reason": "restarted", "lost": None}

Item = Parsed[Event] | Parsed[Gap]


class EventFollower:
    def __init__(
        self,
        node: NodeClient,
        filters: Mapping[str, str],
        replay: bool,
        on_item: Callable[[Item], None],
        on_status: Callable[[str], None],
    ) -> None:
        self._node = node
        self._filters = filters
        self._replay = replay
        self._on_item = on_item
        self._on_status = on_status
        self._last_id: str | None = None
        self._connections = 0
        self._instance: str | None = None

    async def run(self) -> NoReturn:
        """Ends only by raising. A node that was never reached is not waited for."""
        began = (await self._node.state()).value
        self._instance, pause = began.instance, FIRST_RETRY_S
        while True:
            connections = self._connections
            try:
                await self._read(began.time)
                why = f"{self._node.address.label} ended the stream."
            except NodeError as failure:
                if not self._connections or failure.code not in (Exit.NO_NODE, Exit.UNWELL):
                    raise
                why = failure.message
            if self._connections > connections:
                self._on_status(f"{why} Reconnecting.")
                pause = FIRST_RETRY_S
            await asyncio.sleep(pause)
            pause = min(pause * 2, MAX_RETRY_S)

    async def _read(self, began_at: float) -> None:
        node, replay, since, instance = self._node, self._replay, None, self._instance
        if self._connections and self._last_id is None:
            # No event has come, so there is no id to resume from: take what is kept since we began.
            instance = (await node.state()).value.instance
            replay, since = True, None if self._replay else began_at
        query = {**self._filters, "replay": str(replay)}
        headers = {} if self._last_id is None else {"Last-Event-ID": self._last_id}
        async with node.open("GET", "/events", query, _TIMEOUT, headers) as response:
            if response.content_type != "text/event-stream":
                raise node.not_inferpulse_error("not an event stream")
            verb = "Reconnected to" if self._connections else "Following"
            self._on_status(f"{verb} {node.address.label}.")
            self._connections += 1
            if instance != self._instance:
                self._on_item(parse(_RESTARTED, Gap))
                self._instance, since = instance, None
            async with aclosing(self._frames(response)) as frames:
                async for frame in frames:
                    self._deliver(frame, since)

    def _deliver(self, frame: dict[bytes, bytes], since: float | None) -> None:
        if b"data" not in frame:
            return
        name, node = frame.get(b"event"), self._node
        if name == b"gap":
            self._on_item(node.parse(node.decode(frame[b"data"]), Gap))
        elif name is None:
            event = node.parse(node.decode(frame[b"data"]), Event)
            if since is None or event.value.time >= since:
                self._on_item(event)
                self._last_id = frame.get(b"id", b"").decode("ascii", "ignore") or self._last_id

    async def _frames(
        self, response: aiohttp.ClientResponse
    ) -> AsyncGenerator[dict[bytes, bytes], None]:
        """Whole frames only: one that a broken connection cut short comes again on resuming."""
        pending = b""
        async for chunk in response.content.iter_any():
            *frames, pending = (pending + chunk).split(b"\n\n")
            if len(pending) > MAX_FRAME_BYTES:
                raise self._node.not_inferpulse_error("an event of more than 1 MiB")
            for frame in frames:
                fields = (line.partition(b":") for line in frame.split(b"\n"))
                yield {name: value.strip() for name, _, value in fields}
