"""Reads the client's request body in chunks, then waits for its disconnect."""

import asyncio
from collections.abc import AsyncIterator

from starlette.types import Message, Receive


class Upload:
    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._messages: asyncio.Queue[Message] = asyncio.Queue(maxsize=1)

    async def read_until_disconnect(self) -> None:
        while (message := await self._receive())["type"] == "http.request":
            await self._messages.put(message)
            del message  # or the prompt would stay in memory for as long as the answer runs

    async def body(self) -> AsyncIterator[bytes] | bytes | None:
        """The body itself if it came in one piece, and `None` if there is none."""
        first = await self._messages.get()
        return self._chunks(first) if first.get("more_body") else first.get("body") or None

    async def _chunks(self, message: Message) -> AsyncIterator[bytes]:
        while True:
            if chunk := message.get("body"):
                yield chunk
            if not message.get("more_body"):
                return
            message = await self._messages.get()
