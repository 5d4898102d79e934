"""Ends a request in the app's place, in a way that its client cannot take for success."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from starlette.types import Send

# The client may have gone, or may not be reading.
SEND_TIMEOUT_S = 1.0


async def send_last(
    sending: Awaitable[None], discard: Callable[[], Awaitable[None]], end_with: Send | None = None
) -> None:
    """Also reads what is left of the request's body. On HTTP/2, unread bytes would hold up the
    other requests of the connection, and this response too.

    `end_with` ends a response that `sending` has left open until then. Hypercorn drops the whole
    connection if more of a request arrives after its response has ended."""
    discarding = asyncio.ensure_future(discard())
    try:
        with suppress(OSError, TimeoutError):
            async with asyncio.timeout(SEND_TIMEOUT_S):
                await sending
                await discarding
    finally:
        discarding.cancel()
    if end_with is not None:
        with suppress(Exception):  # as above, or the response never began
            async with asyncio.timeout(SEND_TIMEOUT_S):
                await end_with({"type": "http.response.body", "body": b""})


async def break_response(send: Send) -> None:
    """For a response to which no error can be added.

    A server breaks the connection when we return with the body unfinished. But Starlette's
    `BaseHTTPMiddleware`, if it is outside us, would finish the body first. A message of no known
    type makes it raise instead. A server that gets the message raises here.
    """
    with suppress(Exception):
        await send({"type": "inferpulse.response.abort"})
