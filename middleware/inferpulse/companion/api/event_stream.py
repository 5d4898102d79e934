"""`/pulse/events`: the bus as server-sent events, with resuming, and a notice of each gap."""

import asyncio
import re
from collections.abc import Callable, Iterator
from functools import partial

import msgspec
from starlette.datastructures import QueryParams
from starlette.types import Receive, Scope, Send

from inferpulse.common.clock import call_on
from inferpulse.common.responses import HttpError, Query
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.events.feed import Feed, FeedOptions
from inferpulse.parsing.values import one_of, parse_duration, parse_switch
from inferpulse.schema.catalogue import FAMILIES, find_kind
from inferpulse.schema.event import Event, Filter

MAX_STREAMS = 32
KEEP_ALIVE_S = 15.0
MIN_KEEP_ALIVE_S = 1.0
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


class EventStreams:
    """One worker's open streams. They are used on the routes' event loop."""

    def __init__(self, bus: Bus, numbers: Iterator[int]) -> None:
        self.bus = bus
        self.numbers = numbers
        self.open: set[Feed] = set()
        self.is_closing = False

    def close_all(self) -> None:
        """Each ends once it has what has been published."""
        self.is_closing = True
        for feed in list(self.open):
            feed.subscription.close()

    def note_gap(self, reason: str) -> None:
        """From any thread."""
        for feed in list(self.open):
            feed.note_gap(reason)

    def respond_to(
        self, params: QueryParams, last_id: str, our_id: Callable[[str], str]
    ) -> "_Stream":
        filters = ("kind", "family", "request_id")
        query = Query(params, (*filters, "replay", "follow", "keep_alive"))
        kinds = query.many("kind", lambda name: find_kind(name).name)
        families = query.many("family", one_of(*FAMILIES))
        position = _parse_position(last_id.strip())
        replay = position is None and bool(query.one("replay", parse_switch))
        follow = query.one("follow", parse_switch) is not False
        keep_alive = query.one("keep_alive", _parse_keep_alive) or KEEP_ALIVE_S
        if not (follow or replay or position):
            message = "With follow=false there is nothing to send: add replay=true."
            raise HttpError(400, "bad_parameter", message)
        ids = [our_id(any_id) for any_id in query.many("request_id", str)]
        if self.is_closing:
            raise HttpError(503, "stopping", "The server is stopping.")
        if len(self.open) >= MAX_STREAMS:
            raise HttpError(
                429, "too_many_streams", f"{MAX_STREAMS} event streams are open already."
            )
        options = FeedOptions(Filter(kinds, families, frozenset(ids)), position, replay)
        return _Stream(self, options, follow, keep_alive)


def _parse_keep_alive(text: str) -> float:
    if not MIN_KEEP_ALIVE_S <= (seconds := parse_duration(text)) <= KEEP_ALIVE_S:
        raise ValueError(f"a duration from {MIN_KEEP_ALIVE_S:g} s to {KEEP_ALIVE_S:g} s")
    return seconds


def _parse_position(last_id: str) -> tuple[str, int] | None:
    if not last_id:
        return None
    if (found := re.fullmatch(r"(\w{1,32})-([0-9]{1,18})", last_id)) is None:
        message = "Last-Event-ID must be the `id` of an event from this stream."
        raise HttpError(400, "bad_parameter", message)
    return found[1], int(found[2])


class _Stream:
    def __init__(
        self, streams: EventStreams, options: FeedOptions, follow: bool, keep_alive: float
    ) -> None:
        self._streams = streams
        self._follow = follow
        self._keep_alive = keep_alive
        self._ready = asyncio.Event()
        wake = partial(call_on, asyncio.get_running_loop(), self._ready.set)
        self._feed = Feed(streams.bus, f"stream#{next(streams.numbers)}", options, wake)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """It is cancelled when its reader leaves."""
        self._streams.open.add(self._feed)
        try:
            await self._write(send)
        finally:
            self._streams.open.discard(self._feed)
            self._feed.subscription.close()

    async def _write(self, send: Send) -> None:
        async def write(body: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        past, gap = self._feed.open()
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await write(b": connected\n\n" + (b"" if gap is None else _gap_frame(gap, None)))
        while past:
            await write(_frames(past[:256]))
            del past[:256]
        subscription, reported_lost = self._feed.subscription, 0
        while True:
            self._ready.clear()
            closed = subscription.closed
            while events := subscription.take():
                lost, reported_lost = subscription.lost - reported_lost, subscription.lost
                await write((_gap_frame("slow_reader", lost) if lost else b"") + _frames(events))
            while self._feed.gaps:
                await write(_gap_frame(self._feed.gaps.pop(0), None))
            if closed or not self._follow:
                return await write(b"", more=False)
            try:
                async with asyncio.timeout(self._keep_alive):
                    await self._ready.wait()
            except TimeoutError:
                await write(b": keep-alive\n\n")


def _frames(events: list[Event]) -> bytes:
    encode = msgspec.json.encode
    return b"".join(
        b"id: %b-%d\ndata: %b\n\n" % (event.instance.encode(), event.seq, encode(event))
        for event in events
    )


def _gap_frame(reason: str, lost: int | None) -> bytes:
    gap = {"kind": "gap", "reason": reason, "lost": lost}
    return b"event: gap\ndata: %b\n\n" % msgspec.json.encode(gap)
