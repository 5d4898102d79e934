"""The HTTP client, with everything turned off that would add to a request or limit it."""

import asyncio
import errno
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import aiohttp
from aiohttp.connector import Connection
from starlette.types import Scope

from inferpulse.schema.text import decode_header
from inferpulse.server.wire.dialect import Problem
from inferpulse_app.proxy.address import Address
from inferpulse_app.proxy.headers import Headers

MAX_HEADER_BYTES = 64 * 1024
# aiohttp stops reading from the upstream once it holds twice this for a slow client.
_READ_BUFFER_BYTES = 64 * 1024


class UpstreamError(Exception):
    """A subclass's name is the failed request's `error_type`. None has a text: the client
    library's own quote the URL and its query."""

    problem: Problem


class UpstreamUnreachable(UpstreamError):
    problem = Problem(502, "upstream_unreachable", "The upstream server cannot be reached.")


class UpstreamTlsFailed(UpstreamError):
    problem = Problem(502, "upstream_tls_failed", "TLS to the upstream server failed.")


class UpstreamBroke(UpstreamError):
    problem = Problem(502, "upstream_broke", "The upstream server gave no whole, valid answer.")


class OutOfFileDescriptors(UpstreamError):
    problem = Problem(503, "too_many_connections", "The proxy is at its limit on open files.")


class _AbortingConnector(aiohttp.TCPConnector):
    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        connection = await super().connect(*args, **kwargs)
        if connection.transport is not None:
            connection.add_callback(partial(_abort_if_unsent, connection.transport))
        return connection


def _abort_if_unsent(transport: asyncio.Transport) -> None:
    """A plain close first sends what is buffered, so an upstream that does not read holds it up."""
    if transport.get_write_buffer_size():
        transport.abort()


class Upstream:
    _session: aiohttp.ClientSession

    def __init__(self, address: Address) -> None:
        self.address = address

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            # One connection a request: a kept one can be closed just as it is reused, and a POST
            # cannot be sent again. In llama.cpp, each idle one would also hold a thread.
            connector=_AbortingConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            auto_decompress=False,
            trust_env=False,
            read_bufsize=_READ_BUFFER_BYTES,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        ) as self._session:
            yield

    async def send_request(
        self, scope: Scope, headers: Headers, body: AsyncIterator[bytes] | bytes | None
    ) -> aiohttp.ClientResponse:
        """Returns once the answer's headers are in. The caller closes the response."""
        try:
            response = await self._session.request(
                scope["method"],
                self.address.url_for(
                    decode_header(scope["raw_path"]), decode_header(scope["query_string"])
                ),
                # aiohttp writes headers as UTF-8 only.
                headers=[(name.decode(), decode_header(value)) for name, value in headers],
                data=body,
                allow_redirects=False,
            )
        except aiohttp.ClientSSLError:
            raise UpstreamTlsFailed from None
        except aiohttp.ClientConnectorError as error:
            no_files = error.errno in (errno.EMFILE, errno.ENFILE)
            raise (OutOfFileDescriptors if no_files else UpstreamUnreachable) from None
        except aiohttp.ClientError:
            raise UpstreamBroke from None
        if not 200 <= response.status < 600:
            response.close()
            raise UpstreamBroke
        _fail_reads_on_close(response)
        return response

    async def check_listening(self) -> None:
        """An upstream with no health route, such as Ollama, would otherwise die unnoticed."""
        origin = self.address.origin
        _, connection = await asyncio.open_connection(origin.raw_host, origin.port)
        connection.close()


def _fail_reads_on_close(response: aiohttp.ClientResponse) -> None:
    """On a garbled chunk aiohttp closes the connection, but leaves the body's reader waiting."""
    content = response.content

    def on_close(closed: asyncio.Future[None]) -> None:
        cause = None if closed.cancelled() else closed.exception()
        if not content.is_eof() and content.exception() is None:
            content.set_exception(cause or aiohttp.ClientPayloadError())

    protocol = response.connection.protocol if response.connection else None
    if (closed := getattr(protocol, "closed", None)) is not None:  # older releases lack it
        closed.add_done_callback(on_close)
