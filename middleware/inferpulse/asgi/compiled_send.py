"""The Python side of `_fast_send.c`. Importing it fails if that was not compiled."""

from collections.abc import Awaitable

from starlette.types import Message, Send

from inferpulse.asgi import _fast_send
from inferpulse.asgi.send_wrapper import SendWrapper
from inferpulse.requests.verdict import CLIENT_LEFT


class CompiledSendWrapper(SendWrapper):
    """It does not keep its `FastSend`, since a cycle would wait for the collector."""

    __slots__ = ()

    def for_app(self) -> Send:
        return _fast_send.FastSend(self, self._send_chunk, self._now, self._record, self._response)

    # What `FastSend` calls.

    async def send_in_python(self, fast: _fast_send.FastSend, message: Message) -> None:
        fast.disarm()
        await self.send(message)
        if self.reader is not None and (template := self.reader.template) is not None:
            response, due = self._response, self._progress.due
            fast.arm(*template, response.chunks, response.last_chunk_at, response.usual_gap_s, due)

    async def wait_for(self, sending: Awaitable[None]) -> None:
        """For a server whose `send` returns something else than a coroutine."""
        await sending

    def note_waiting(self, since: float) -> int:
        self.pending_sends += 1
        self._response.sending_since = since
        return self._loop_watch.checks

    def note_returned(self, since: float, checks: int) -> None:
        self.pending_sends -= 1
        if self._loop_watch.checks != checks and self._record.answered_at is None:
            self._response.note_send(since, self._now())
        self._response.sending_since = None

    def note_client_gone(self) -> None:
        self._services.requests.end(self._record, CLIENT_LEFT)
