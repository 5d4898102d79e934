"""Streams the upstream's response to the client. A truncated one is never ended cleanly."""

import types
from collections.abc import Coroutine, Generator
from typing import Any

from starlette.types import Send

from inferpulse.server.wire.dialect import Dialect
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.reader import ResponseReader
from inferpulse.server.wire.response import open_reader
from inferpulse_app.proxy.headers import Headers
from inferpulse_app.proxy.upstream import Connection, UpstreamBroke

_BODY = "http.response.body"


class Download:
    """A token's piece is sent from within the callback that received it. Waking the task for each
    would cost more than all else that is done with it. The task takes over a send that must wait.
    """

    def __init__(self, connection: Connection, dialect: Dialect | None, send: Send) -> None:
        self._connection = connection
        self._dialect = dialect
        self._send: Any = send
        self._last_sent = b""
        # A send that has begun, and what it waits for.
        self._waiting: tuple[Coroutine[Any, Any, None], object] | None = None
        self._error: Exception | None = None

    async def run(self, headers: Headers) -> bool:
        """Returns whether it sent a last message. With none, the server breaks the connection."""
        connection, send = self._connection, self._send
        await send({"type": "http.response.start", "status": connection.status, "headers": headers})
        # Where closing the connection ends a body, only its content tells a crash from the end.
        detector = self._open_reader() if connection.ends_by_closing else None
        while True:
            # The last bytes must say so, or a client that leaves on having them all would count
            # as having cancelled.
            piece, ended = connection.take_body(), connection.has_ended
            if piece or ended:
                is_cut = detector is not None and _is_truncated(detector, piece, ended=ended)
                await send({"type": _BODY, "body": piece, "more_body": is_cut or not ended})
                self._last_sent = piece or self._last_sent
                if is_cut:
                    break
                if ended:
                    return True
            elif connection.error is not None:
                break
            elif detector is not None:
                await connection.wait_for_news()
            else:
                await self._send_as_they_come()
        if (reader := detector or self._open_reader()) and (frame := self._error_frame(reader)):
            await send({"type": _BODY, "body": frame, "more_body": True})
        return False

    async def _send_as_they_come(self) -> None:
        self._connection.on_piece = self._send_now
        try:
            await self._connection.wait_for_news()
        finally:
            self._connection.on_piece = None
            waiting, self._waiting = self._waiting, None
        if self._error is not None:
            raise self._error
        if waiting is not None:
            await _finish(*waiting)

    def _send_now(self, piece: bytes) -> None:
        self._last_sent = piece
        sending = self._send({"type": _BODY, "body": piece, "more_body": True})
        try:
            self._waiting = sending, sending.send(None)
        except StopIteration:
            return
        except Exception as error:
            self._error = error
        self._connection.on_piece = None
        self._connection.notify()

    def _open_reader(self) -> ResponseReader | None:
        """A reader, if the route is tracked and the body's length is not given."""
        found = dict(self._connection.headers)
        if self._dialect is None or b"content-length" in found:
            return None
        described = found.get(b"content-type", b""), found.get(b"content-encoding", b"")
        return open_reader(
            self._dialect, ParsedResponse(), *described, self._connection.status or 0
        )

    def _error_frame(self, reader: ResponseReader) -> bytes | None:
        """`None` unless what was last sent certainly ended a frame."""
        frame = reader.error_frame(UpstreamBroke.problem)
        if frame is None or not self._last_sent:
            return frame
        frame_ends = (b"\n\n", b"\r\n\r\n") if frame.endswith(b"\n\n") else b"\n"
        return frame if self._last_sent.endswith(frame_ends) else None


@types.coroutine
def _finish(begun: Any, awaited: object) -> Generator[object, None, None]:
    """Awaits a coroutine that has been run as far as its first wait."""
    try:
        yield awaited
        yield from begun
    finally:
        begun.close()


def _is_truncated(reader: ResponseReader, piece: bytes, *, ended: bool) -> bool:
    reader.feed(piece, 0.0)
    if ended:
        reader.close(0.0)
    parsed = reader.response
    # An answer that the server closed in good order is passed on as it is, whole or not.
    return parsed.error in ("stream_incomplete", "no_response") and parsed.fault == "node"
