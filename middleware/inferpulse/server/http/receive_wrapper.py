"""Keeps exactly one reader on a request's `receive`, so that a client's leaving is seen at once.

While the app waits in `receive` it is that reader, which is the usual case and costs nothing. When
a turn of the loop finds nobody waiting there, a task of ours takes over for good.
"""

import asyncio
from contextlib import suppress
from typing import Any, Protocol

from starlette.types import Message, Receive

from inferpulse.server.http.upload_budget import UploadBudget

# A request asks for a slot once its body is in, or this much of it, or all that the budget holds.
ADMIT_AFTER_BYTES = 64 * 1024 * 1024


class ReceiveListener(Protocol):
    @property
    def in_flight(self) -> bool:
        """Whether a disconnect would still matter."""

    def body_part_arrived(self, part: bytes, *, last: bool) -> None: ...

    def upload_evicted(self) -> None:
        """The request has no slot, and there is no room for its body."""

    def client_left(self) -> None: ...

    def server_gave_up(self) -> None:
        """The server's `receive` raised, when all that it could still report was a disconnect."""


class ReceiveWrapper:
    __slots__ = (
        "_body_ended",
        "_budget",
        "_buffered",
        "_changed",
        "_closed",
        "_error",
        "_interrupted",
        "_listener",
        "_loop",
        "_reader",
        "_reader_check",
        "_receive",
        "_waiting_app",
        "arrived",
        "is_over_budget",
        "size",
    )

    def __init__(
        self, receive: Receive, listener: ReceiveListener, loop: asyncio.AbstractEventLoop
    ) -> None:
        # Set while the request waits for a slot. Otherwise at most one message is buffered.
        self._budget: UploadBudget | None = None
        self.arrived = self._body_ended = self.is_over_budget = False
        self._receive = receive
        self._listener: ReceiveListener | None = listener
        self._loop = loop
        self._buffered: list[Message] = []
        self.size = 0
        self._closed: Message | None = None
        self._error: Exception | None = None
        self._changed: list[asyncio.Future[None]] = []
        self._reader: asyncio.Task[None] | None = None
        # The app's task, while it is in the server's `receive`.
        self._waiting_app: asyncio.Task[Any] | None = None
        self._interrupted = False
        self._reader_check: asyncio.Handle | None = None

    def watch(self) -> None:
        """Make sure that somebody is reading by the next turn of the loop."""
        if self._reader_check is None and self._closed is None:
            self._reader_check = self._loop.call_soon(self._start_reader_if_unread)

    def _start_reader(self) -> None:
        if self._reader is None and self._closed is None and self._error is None:
            self._reader = self._loop.create_task(self._read())

    def read_ahead(self, budget: UploadBudget) -> None:
        """Take in the body now, though the app is not reading it. Unread, it would hide a
        client's leaving, and on HTTP/2 hold up the other requests of its connection."""
        self._budget = budget
        self._start_reader()

    def stop_reading_ahead(self) -> None:
        if self._budget is not None:
            self._budget.release(self)
            self._budget = None

    def evict(self) -> None:
        if self._listener is not None:
            self._listener.upload_evicted()

    @property
    def waits_for_client(self) -> bool:
        """More of the body is due, and it is not the app's slow reading that holds it up."""
        return not self._body_ended and (self._budget is not None or not self._buffered)

    def close(self) -> None:
        """From now on the app hears that the client has gone."""
        self._closed = self._closed or {"type": "http.disconnect"}
        self._listener = None
        if self._budget is not None:
            self.stop_reading_ahead()
            self._buffered.clear()
        if self._reader is not None:
            self._reader.cancel()
        elif self._waiting_app is not None and not self._interrupted:
            self._interrupted = self._waiting_app.cancel()
        if self._changed:
            self.notify()

    async def discard_rest(self, *, is_coming: bool = False) -> None:
        """After `close`: read to its end an upload that has begun, or that `is_coming`."""
        with suppress(Exception):  # the server's own, about a request that is over
            while (self.size or is_coming) and not self._body_ended:
                self._body_ended = not (await self._receive()).get("more_body")

    async def receive(self) -> Message:
        while True:
            if self._buffered:
                self.notify()
                return self._buffered.pop(0)
            if self._error is not None:
                raise self._error
            if self._closed is not None:
                return self._closed
            if self._reader is not None or self._waiting_app is not None:
                await self.changed()
                continue
            task = self._waiting_app = asyncio.current_task(self._loop)
            cancels = task.cancelling() if task else 0
            try:
                message = await self._receive()
            except asyncio.CancelledError:
                # As `asyncio.timeout` does it: a cancel that is only ours goes no further.
                if not (self._interrupted and task and task.uncancel() <= cancels):
                    raise
                continue
            except Exception:
                self._observe_error()
                raise
            finally:
                self._waiting_app = None
                if self._changed:
                    self.notify()
                if (
                    self._reader_check is None
                    and self._listener is not None
                    and self._listener.in_flight
                ):
                    self.watch()
            if self._interrupted and task:  # the server's `receive` swallowed it
                task.uncancel()
            self._observe(message)
            return message

    async def changed(self) -> None:
        """Wait for the next `notify`."""
        waiter = self._loop.create_future()
        self._changed.append(waiter)
        try:
            await waiter
        except asyncio.CancelledError:
            if waiter in self._changed:
                self._changed.remove(waiter)
            raise

    def notify(self) -> None:
        waiters, self._changed = self._changed, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    def _start_reader_if_unread(self) -> None:
        self._reader_check = None
        if self._waiting_app is None:
            self._start_reader()

    async def _read(self) -> None:
        # After the last part of the body only a disconnect can come, so that read need not wait.
        just_ended = False
        while True:
            while self._buffered and not just_ended and not self._reads_ahead():
                await self.changed()
            try:
                message = await self._receive()
            except Exception as error:
                self._error, self.arrived = error, True
                self._observe_error()
                self.notify()
                return
            self._observe(message)
            self.notify()
            if self._closed is not None:
                return
            self._buffered.append(message)
            just_ended = not just_ended and not message.get("more_body", False)
            del message  # or the prompt would stay in memory for as long as the stream runs

    def _reads_ahead(self) -> bool:
        return self._budget is not None and not (self._body_ended or self.is_over_budget)

    def _observe_error(self) -> None:
        """Ray Serve raises here when it cancels a request. An error during the upload is the app's
        to answer, as when an outer middleware limits the body's size."""
        if self._body_ended and self._listener is not None:
            self._listener.server_gave_up()

    def _observe(self, message: Message) -> None:
        if (listener := self._listener) is None:
            return
        if message["type"] == "http.disconnect":
            self._closed, self._body_ended = message, True
            listener.client_left()
        elif not self._body_ended:
            part, self._body_ended = message.get("body", b""), not message.get("more_body")
            self.size += len(part)
            if self._budget is not None:
                self.is_over_budget = not self._budget.take(self, len(part), last=self._body_ended)
            self.arrived = self._body_ended or self.is_over_budget or self.size > ADMIT_AFTER_BYTES
            listener.body_part_arrived(part, last=self._body_ended)
