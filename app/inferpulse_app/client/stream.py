"""Reads one node's events, from where the last connection to it stopped."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing

import aiohttp

from inferpulse.companion.api.event_stream import KEEP_ALIVE_S
from inferpulse.schema.timeline import SavedEvent
from inferpulse_app.client.connection import TIMEOUT_S
from inferpulse_app.client.node import NodeClient
from inferpulse_app.records.schema import Gap, Parsed

MAX_FRAME_BYTES = 2**20
_TIMEOUT = aiohttp.ClientTimeout(connect=TIMEOUT_S, sock_read=3 * KEEP_ALIVE_S)

Item = Parsed[SavedEvent] | Parsed[Gap]


class EventStream:
    """Of one run of a node, at whichever of its addresses."""

    def __init__(self, filters: Mapping[str, str], since: float | None, *, replay: bool) -> None:
        """`since` is by the node's clock: what is replayed from before it is left out."""
        self._filters = filters
        self._since = since
        self._replay = replay
        self._last_id: str | None = None

    async def read(
        self, node: NodeClient, on_connected: Callable[[], None], on_item: Callable[[Item], None]
    ) -> None:
        """Until the node ends the stream, or raises `NodeError`."""
        replay = self._replay and self._last_id is None
        # Until an event has come there is no id to resume from, so a later try must replay.
        self._replay, since = True, self._since if replay else None
        query = {**self._filters, "replay": str(replay)}
        headers = {} if self._last_id is None else {"Last-Event-ID": self._last_id}
        async with node.open("GET", "/events", query, _TIMEOUT, headers) as response:
            if response.content_type != "text/event-stream":
                raise node.not_inferpulse_error("not an event stream")
            on_connected()
            async with aclosing(_frames(node, response)) as frames:
                async for frame in frames:
                    if (item := self._item_in(node, frame, since)) is not None:
                        on_item(item)

    def _item_in(
        self, node: NodeClient, frame: dict[bytes, bytes], since: float | None
    ) -> Item | None:
        name = frame.get(b"event")
        if b"data" not in frame or name not in (None, b"gap"):
            return None
        if name == b"gap":
            return node.parse(node.decode(frame[b"data"]), Gap)
        event = node.parse(node.decode(frame[b"data"]), SavedEvent)
        if since is not None and event.value.time < since:
            return None
        self._last_id = frame.get(b"id", b"").decode("ascii", "ignore") or self._last_id
        return event


async def _frames(
    node: NodeClient, response: aiohttp.ClientResponse
) -> AsyncGenerator[dict[bytes, bytes], None]:
    """Whole frames only: one that a broken connection cut short comes again on resuming."""
    pending = b""
    async for chunk in response.content.iter_any():
        *frames, pending = (pending + chunk).split(b"\n\n")
        if len(pending) > MAX_FRAME_BYTES:
            raise node.not_inferpulse_error("an event of more than 1 MiB")
        for frame in frames:
            fields = (line.partition(b":") for line in frame.split(b"\n"))
            yield {name: value.strip() for name, _, value in fields}
