"""The one reader of a request's `receive`, so that a client's leaving is seen at once."""

import asyncio
from collections import deque
from collections.abc import Callable

from starlette.types import Message, Receive

from inferpulse.wire.request_body import MAX_REQUEST_BYTES


class Inbox:
    __slots__ = (
        "_body_parts",
        "_changed",
        "_closed",
        "_error",
        "_held",
        "_on_body",
        "_on_disconnect",
        "_reader",
        "_receive",
        "_size",
        "arrived",
        "read_ahead",
    )

    def __init__(
        self,
        receive: Receive,
        on_body: Callable[[bytes | None], None],
        on_disconnect: Callable[[], None],
    ) -> None:
        """`on_body` gets the whole body once, or `None` once it is past the limit."""
        # While the request waits for a slot, up to a MiB is held; otherwise, one message.
        self.read_ahead = False
        self.arrived = False
        self._receive = receive
        self._on_body = on_body
        self._on_disconnect = on_disconnect
        self._held: deque[Message] = deque()
        self._body_parts: list[bytes] = []
        self._size = 0
        self._closed: Message | None = None
        self._error: Exception | None = None
        self._changed: list[asyncio.Future[None]] = []
        self._reader: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self._reader is None:
            self._reader = asyncio.create_task(self._read())

    def close(self) -> None:
        """From now on the app hears that the client has gone."""
        self._closed = self._closed or {"type": "http.disconnect"}
        if self._reader is not None:
            self._reader.cancel()
        self.notify()

    async def receive(self) -> Message:
        while True:
            if self._held:
                self.notify()
                return self._held.popleft()
            if self._error is not None:
                raise self._error
            if self._closed is not None:
                return self._closed
            self.start()
            await self.changed()

    async def changed(self) -> None:
        """Wait for the next `notify`."""
        waiter = asyncio.get_running_loop().create_future()
        self._changed.append(waiter)
        try:
            await waiter
        except asyncio.CancelledError:
            if waiter in self._changed:
                self._changed.remove(waiter)
            raise

    def notify(self) -> None:
        if self._changed:
            waiters, self._changed = self._changed, []
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)

    async def _read(self) -> None:
        # After the last part of the body only a disconnect can come, so that read need not wait.
        just_ended = False
        while True:
            while self._held and not just_ended and not (self.read_ahead and not self.arrived):
                await self.changed()
            try:
                message = await self._receive()
            except Exception as error:
                self._error, self.arrived = error, True
                self.notify()
                return
            if message["type"] == "http.disconnect":
                self._closed = message
                self._on_disconnect()
                self.notify()
                return
            self._held.append(message)
            just_ended = not just_ended and not message.get("more_body", False)
            if not self.arrived:
                self._collect(message.get("body", b""), last=just_ended)
            self.notify()
            del message  # or the prompt would stay in memory for as long as the stream runs

    def _collect(self, part: bytes, *, last: bool) -> None:
        self._size += len(part)
        self._body_parts.append(part)
        if last or self._size > MAX_REQUEST_BYTES:
            parts, self._body_parts, self.arrived = self._body_parts, [], True
            self._on_body(b"".join(parts) if self._size <= MAX_REQUEST_BYTES else None)
