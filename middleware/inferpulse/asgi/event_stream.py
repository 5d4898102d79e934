"""`/pulse/events`: the bus as server-sent events, with resume and honest gaps."""

import asyncio
import itertools
import re
from contextlib import suppress

import msgspec
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from inferpulse.asgi.responses import HttpError, Query
from inferpulse.events.catalogue import FAMILIES, find_kind
from inferpulse.events.event import Event
from inferpulse.events.subscription import Filter, Subscription
from inferpulse.runtime import Runtime
from inferpulse.setting_types import one_of, parse_switch

MAX_STREAMS = 32
KEEP_ALIVE_S = 15.0
LAST_WORDS_S = 1.0
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


class EventStreams:
    """All open streams, so that they can be ended: a server waits for them before it exits."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.open: set[Subscription] = set()
        self.closing = False
        self.numbers = itertools.count(1)

    def close_all(self) -> None:
        self.closing = True
        for subscription in list(self.open):
            subscription.close()

    def respond_to(self, request: Request) -> "_Stream":
        query = Query(request.query_params, ("kind", "family", "request_id", "replay"))
        only = Filter(
            query.many("kind", lambda name: find_kind(name).name),
            query.many("family", one_of(*FAMILIES)),
            query.many("request_id", self._our_id),
        )
        after, gap = self._resume_point(request.headers.get("last-event-id", "").strip())
        if after is None and query.one("replay", parse_switch):
            after = 0
        if self.closing:
            raise HttpError(503, "stopping", "The server is stopping.")
        if len(self.open) >= MAX_STREAMS:
            raise HttpError(
                429, "too_many_streams", f"{MAX_STREAMS} event streams are open already."
            )
        return _Stream(self, only, after, gap)

    def _our_id(self, any_id: str) -> str:
        record = self.runtime.requests.find(any_id)
        return any_id if record is None else record.id

    def _resume_point(self, last_id: str) -> tuple[int | None, str | None]:
        if not last_id:
            return None, None
        if not (match := re.fullmatch(r"(\w{1,32})-([0-9]{1,18})", last_id)):
            message = "Last-Event-ID must be the `id` of an event from this stream."
            raise HttpError(400, "bad_parameter", message)
        bus = self.runtime.bus
        if match[1] != bus.instance or int(match[2]) > bus.seq:
            return 0, "restarted"
        return int(match[2]), None


class _Stream:
    def __init__(
        self, streams: EventStreams, only: Filter, after: int | None, gap: str | None
    ) -> None:
        self._streams = streams
        self._only = only
        self._after = after
        self._gap = gap
        self._loop = asyncio.get_running_loop()
        self._ready = asyncio.Event()
        self._closed = asyncio.Event()
        name = f"stream#{next(streams.numbers)}"
        self._subscription = Subscription(name, self._wake, only.accepts, disconnect_when_full=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        bus = self._streams.runtime.bus
        with bus.lock:
            past, forgotten = ([], False) if self._after is None else bus.replay(self._after)
            bus.attach(self._subscription)
        self._streams.open.add(self._subscription)
        self._gap = self._gap or ("expired" if forgotten else None)
        writer = asyncio.create_task(self._write(send, list(filter(self._only.accepts, past))))
        del past
        tasks = [writer, asyncio.create_task(wait_for_disconnect(receive))]
        tasks.append(asyncio.create_task(self._outlast_close()))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._streams.open.discard(self._subscription)
            self._subscription.close()
            for task in tasks:
                task.cancel()
        if writer.done() and not writer.cancelled():
            with suppress(OSError):
                writer.result()

    async def _write(self, send: Send, past: list[Event]) -> None:
        async def write(body: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await write(b": connected\n\n" + (_gap_frame(self._gap, None) if self._gap else b""))
        while past:
            await write(_frames(past[:256]))
            del past[:256]
        subscription, told = self._subscription, 0
        while True:
            self._ready.clear()
            closed = subscription.closed
            while events := subscription.take():
                lost, told = subscription.lost - told, subscription.lost
                await write((_gap_frame("slow_reader", lost) if lost else b"") + _frames(events))
            if closed:
                return await write(b"", more=False)
            try:
                async with asyncio.timeout(KEEP_ALIVE_S):
                    await self._ready.wait()
            except TimeoutError:
                await write(b": keep-alive\n\n")

    async def _outlast_close(self) -> None:
        """A reader that has stopped reading blocks the writer, so the end cannot wait for it."""
        await self._closed.wait()
        await asyncio.sleep(LAST_WORDS_S)

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._ready.set)
            if self._subscription.closed:
                self._loop.call_soon_threadsafe(self._closed.set)


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _frames(events: list[Event]) -> bytes:
    encode = msgspec.json.encode
    return b"".join(
        b"id: %b-%d\ndata: %b\n\n" % (event.instance.encode(), event.seq, encode(event))
        for event in events
    )


def _gap_frame(reason: str, lost: int | None) -> bytes:
    gap = {"kind": "gap", "reason": reason, "lost": lost}
    return b"event: gap\ndata: %b\n\n" % msgspec.json.encode(gap)
