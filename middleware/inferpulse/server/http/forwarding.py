"""Passes a query to the companion, and its answer to the client."""

import asyncio
import itertools
from contextlib import suppress
from functools import partial

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from inferpulse.common.clock import call_on
from inferpulse.schema.messages import Answer, Cancel, EndStreams, Headers, More, Query
from inferpulse.server.link.link import Link

CLOSE_GRACE_S = 1.0
_CHECK_S = 0.25

# `None` says that the companion was lost.
_Parts = asyncio.Queue[Answer | None]


class CompanionAway(Exception):
    """It hangs, is far behind, or cannot be started."""


class Forwarder:
    def __init__(self, link: Link) -> None:
        # No further stream is opened.
        self.is_closing = False
        self._link = link
        self._numbers = itertools.count()
        self._waiting: dict[int, tuple[asyncio.AbstractEventLoop, _Parts]] = {}
        self._streams: dict[asyncio.Task[None], asyncio.AbstractEventLoop] = {}
        link.handle(Answer, lambda answer: self._pass_on(answer.number, answer))
        link.on_change(self._on_companion_change)

    async def ask(
        self,
        path: str,
        query_string: bytes = b"",
        headers: Headers | None = None,
        body: bytes = b"",
    ) -> ASGIApp:
        """Raises `CompanionAway`. A companion that dies meanwhile is waited for."""
        while self._link.is_answering:
            number, parts = next(self._numbers), _Parts()
            self._waiting[number] = asyncio.get_running_loop(), parts
            first = None
            try:
                self._link.tell(Query(number, path, query_string, headers or [], body))
                first = await self._first_part(parts)
            finally:
                if first is None or not first.more:
                    self._forget(number, is_over=first is not None)
            if first is not None and first.more:
                return partial(self._stream, first, parts)
            if first is not None:
                response = Response(first.body, first.status)
                response.raw_headers = first.headers
                return response
        raise CompanionAway

    def end_streams(self) -> None:
        """From any thread. A server waits for its open responses before it exits."""
        self.is_closing = True
        self._link.tell(EndStreams())
        # A reader that has stopped reading blocks its stream, so the end cannot wait for it.
        for task, loop in list(self._streams.items()):
            call_on(loop, partial(loop.call_later, CLOSE_GRACE_S, task.cancel))

    async def _first_part(self, parts: _Parts) -> Answer | None:
        while self._link.is_answering:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CHECK_S):
                    return await parts.get()
        return None

    async def _stream(
        self, first: Answer, parts: _Parts, scope: Scope, receive: Receive, send: Send
    ) -> None:
        async def write() -> None:
            part: Answer | None = first
            start = {"status": first.status, "headers": first.headers}
            await send({"type": "http.response.start", **start})
            while part is not None and part.more:
                await send({"type": "http.response.body", "body": part.body, "more_body": True})
                self._link.tell(More(first.number))
                part = await parts.get()
            await send({"type": "http.response.body", "body": part.body if part else b""})

        writer = asyncio.create_task(write())
        tasks = [writer, asyncio.create_task(wait_for_disconnect(receive))]
        self._streams[writer] = asyncio.get_running_loop()
        if self.is_closing:
            asyncio.get_running_loop().call_later(CLOSE_GRACE_S, writer.cancel)
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._streams[writer]
            self._forget(first.number, is_over=False)
            for task in tasks:
                task.cancel()
        if writer.done() and not writer.cancelled():
            with suppress(OSError):
                writer.result()

    def _forget(self, number: int, *, is_over: bool) -> None:
        del self._waiting[number]
        if not is_over:
            self._link.tell(Cancel(number))

    def _pass_on(self, number: int, part: Answer | None) -> None:
        if (waiting := self._waiting.get(number)) is not None:
            call_on(waiting[0], partial(waiting[1].put_nowait, part))

    def _on_companion_change(self, problem: str | None) -> None:
        for number in list(self._waiting) if problem is not None else ():
            self._pass_on(number, None)


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
