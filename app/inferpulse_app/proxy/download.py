"""Streams the upstream's response to the client. A truncated one is never ended cleanly."""

import aiohttp
from starlette.types import Send

from inferpulse.server.wire.dialect import Dialect
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.reader import ResponseReader
from inferpulse.server.wire.response import open_reader
from inferpulse_app.proxy.headers import Headers
from inferpulse_app.proxy.upstream import UpstreamBroke


async def stream_response(
    response: aiohttp.ClientResponse, headers: Headers, dialect: Dialect | None, send: Send
) -> None:
    """Returning without a last message is what makes the server break the connection."""
    await send({"type": "http.response.start", "status": response.status, "headers": headers})
    reader = _open_reader(response.status, headers, dialect)
    # Where closing the connection is what ends a body, only its content tells a crash from the end.
    break_detector = reader if "transfer-encoding" not in response.headers else None
    content, last_sent = response.content, b""
    while True:
        try:
            chunk = await content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, RuntimeError):
            break  # aiohttp raises the last of these if the connection has already closed
        # The last bytes must say so, or a client that leaves on having them all would count as
        # having cancelled.
        ended = content.at_eof()
        truncated = break_detector is not None and _is_truncated(break_detector, chunk, ended=ended)
        await send(
            {"type": "http.response.body", "body": chunk, "more_body": truncated or not ended}
        )
        last_sent = chunk or last_sent
        if truncated:
            break
        if ended:
            return
    if reader is not None and (frame := _error_frame(reader, last_sent)):
        await send({"type": "http.response.body", "body": frame, "more_body": True})


def _open_reader(status: int, headers: Headers, dialect: Dialect | None) -> ResponseReader | None:
    """A reader, if the route is tracked and the body's length is not given."""
    found = dict(headers)
    if dialect is None or b"content-length" in found:
        return None
    described = found.get(b"content-type", b""), found.get(b"content-encoding", b"")
    return open_reader(dialect, ParsedResponse(), *described, status)


def _is_truncated(reader: ResponseReader, chunk: bytes, *, ended: bool) -> bool:
    reader.feed(chunk, 0.0)
    if ended:
        reader.close(0.0)
    parsed = reader.response
    # An answer that the server closed in good order is passed on as it is, whole or not.
    return parsed.error in ("stream_incomplete", "no_response") and parsed.fault == "node"


def _error_frame(reader: ResponseReader, last_sent: bytes) -> bytes | None:
    """`None` unless what was last sent certainly ended a frame."""
    frame = reader.error_frame(UpstreamBroke.problem)
    if frame is None or not last_sent:
        return frame
    frame_ends = (b"\n\n", b"\r\n\r\n") if frame.endswith(b"\n\n") else b"\n"
    return frame if last_sent.endswith(frame_ends) else None
