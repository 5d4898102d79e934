"""One worker's queries that are being answered. Each is an ASGI call on the routes' event loop."""

import asyncio
import time
from functools import partial
from typing import TYPE_CHECKING

from starlette.types import Message

from inferpulse.common.responses import HttpError
from inferpulse.companion.api.event_stream import EventStreams
from inferpulse.schema.messages import Answer, Cancel, EndStreams, Headers, More, Query

if TYPE_CHECKING:
    from inferpulse.companion.companion import Companion
    from inferpulse.companion.session import Session

# How long a query waits for another worker's latest facts.
FLUSH_TIMEOUT_S = 1.0
# These need no request's chunks so far, which cost the server a little for each stream.
_WITHOUT_RESPONSES = ("/state", "/metrics", "/usage", "/summary", "/trend", "/cache", "/runs")


class OpenQueries:
    def __init__(self, companion: "Companion", session: "Session") -> None:
        self.streams = EventStreams(companion.bus, companion.routes.stream_numbers)
        self._companion = companion
        self._session = session
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._sent_on: dict[int, asyncio.Event] = {}
        self._is_used = False

    def receive(self, message: object) -> None:
        """From any thread."""
        self._is_used |= isinstance(message, Query)
        if self._is_used:
            self._companion.routes.call(partial(self._take, message))

    def cancel_all(self) -> None:
        for number in list(self._tasks):
            self.receive(Cancel(number))

    def _take(self, message: object) -> None:
        match message:
            case Query(number):
                self._tasks[number] = task = asyncio.create_task(self._answer(message))
                task.add_done_callback(lambda _: self._tasks.pop(number, None))
            case More(number) if number in self._sent_on:
                self._sent_on[number].set()
            case Cancel(number) if number in self._tasks:
                self._tasks[number].cancel()
            case EndStreams():
                self.streams.close_all()

    async def _answer(self, query: Query) -> None:
        session, number = self._session, query.number
        status, headers = 500, Headers()

        async def send(message: Message) -> None:
            nonlocal status, headers
            if message["type"] == "http.response.start":
                status, headers = message["status"], list(message["headers"])
                return
            more = message.get("more_body", False)
            sent_on.clear()
            session.send(Answer(number, status, headers, message["body"], more))
            if more:
                await sent_on.wait()

        sent_on = self._sent_on[number] = asyncio.Event()
        scope = {"type": "http", "method": "GET"}
        try:
            silent_workers = await self._catch_up(query.path not in _WITHOUT_RESPONSES)
            answer = await self._companion.routes.answer(query, session, silent_workers)
            await answer(scope, asyncio.Future, send)
        except Exception as error:
            self._companion.errors.note("routing", error)
            problem = HttpError(500, "internal_error", f"The query raised {type(error).__name__}.")
            await problem.response(scope, asyncio.Future, send)
        finally:
            del self._sent_on[number]

    async def _catch_up(self, with_responses: bool) -> int:
        """Afterwards each worker's facts until now have been applied. Returns the number of
        workers of which that is not so."""
        companion = self._companion

        async def flush(instance: str) -> bool:
            is_own = instance == self._session.worker.instance
            try:
                async with asyncio.timeout(None if is_own else FLUSH_TIMEOUT_S):
                    # A replacement waits for the workers that its predecessor had.
                    while (session := companion.sessions.get(instance)) is None:
                        if instance not in companion.workers.by_instance:
                            return True
                        await asyncio.sleep(0.01)
                    asked_at = session.unanswered_since
                    if not is_own and asked_at and time.monotonic() - asked_at > FLUSH_TIMEOUT_S:
                        return False
                    await asyncio.wrap_future(session.ask_to_flush(with_responses=with_responses))
            except TimeoutError:
                return False
            return True

        flushed = await asyncio.gather(*map(flush, list(companion.workers.by_instance)))
        return flushed.count(False)
