"""One request's connection to the upstream. llhttp parses the answer.

A connection is kept for another request only if the upstream's keep-alive time is known. Otherwise
the upstream could close it just as it is reused, and a POST cannot be sent again. In llama.cpp,
each idle connection would also hold a thread.
"""

import asyncio
import errno
import ssl
import time
from collections import deque
from collections.abc import Callable
from typing import cast

import httptools

from inferpulse.server.wire.dialect import Problem
from inferpulse_app.proxy.address import Address
from inferpulse_app.proxy.headers import Headers

MAX_HEAD_BYTES = 64 * 1024
# Reading stops once this much waits for a slow client.
_MAX_UNSENT_BYTES = 128 * 1024


class UpstreamError(Exception):
    """A subclass's name is the failed request's `error_type`. None has a text, which could quote
    a URL or an answer."""

    problem: Problem


class UpstreamUnreachable(UpstreamError):
    problem = Problem(502, "upstream_unreachable", "The upstream server cannot be reached.")


class UpstreamTlsFailed(UpstreamError):
    problem = Problem(502, "upstream_tls_failed", "TLS to the upstream server failed.")


class UpstreamBroke(UpstreamError):
    problem = Problem(502, "upstream_broke", "The upstream server gave no whole, valid answer.")


class OutOfFileDescriptors(UpstreamError):
    problem = Problem(503, "too_many_connections", "The proxy is at its limit on open files.")


class Upstream:
    def __init__(self, address: Address) -> None:
        self.address = address
        # Each with the time until which it is safe to use. The newest is last.
        self._idle: deque[tuple[asyncio.Transport, float]] = deque()
        self._tls = ssl.create_default_context() if address.origin.scheme == "https" else None
        if self._tls is not None and address.socket_path is not None:
            # The certificate is for the public name, and only we can reach this socket.
            self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE

    def reuse(self, connection: "Connection") -> bool:
        """Gives it a kept connection, if there is one."""
        while self._idle:
            transport, good_until = self._idle.pop()
            if time.monotonic() < good_until and not transport.is_closing():
                transport.set_protocol(connection)
                connection.connection_made(transport)
                return True
            transport.abort()
        return False

    def release(self, connection: "Connection") -> None:
        keeps_alive_s = self.address.keeps_alive_s
        if (transport := connection.reusable_transport() if keeps_alive_s else None) is None:
            return connection.close()
        while self._idle and self._idle[0][0].is_closing():
            self._idle.popleft()
        return self._idle.append((transport, time.monotonic() + keeps_alive_s / 2))

    async def connect(self, connection: "Connection") -> None:
        try:
            await self._open(connection, self._tls)
        except ssl.SSLError:
            connection.close(UpstreamTlsFailed)
        except OSError as error:
            no_files = error.errno in (errno.EMFILE, errno.ENFILE)
            connection.close(OutOfFileDescriptors if no_files else UpstreamUnreachable)

    async def check_listening(self) -> None:
        """An upstream with no health route, such as Ollama, would otherwise die unnoticed."""
        (await self._open(asyncio.Protocol(), None)).close()

    async def _open(
        self, protocol: asyncio.Protocol, tls: ssl.SSLContext | None
    ) -> asyncio.Transport:
        loop, origin = asyncio.get_running_loop(), self.address.origin
        if (path := self.address.socket_path) is not None:
            name = origin.raw_host if tls else None
            opening = loop.create_unix_connection(
                lambda: protocol, path, ssl=tls, server_hostname=name
            )
        else:
            host, port = origin.raw_host or "", origin.port or 0
            opening = loop.create_connection(lambda: protocol, host, port, ssl=tls)
        return (await opening)[0]


class Connection(asyncio.Protocol):
    """One task writes the request, and may begin before the connection is made. Another reads the
    answer, which is in the public attributes."""

    def __init__(self, *, expects_body: bool) -> None:
        # The writer sets it once the whole request is written.
        self.is_sent = False
        # Set once the final head has come.
        self.status: int | None = None
        self.headers: Headers = []
        self.has_ended = False
        # Only the closing of the connection ends the body, as in HTTP/1.0.
        self.ends_by_closing = False
        # Set once it has closed before the answer's end.
        self.error: type[UpstreamError] | None = None
        # While it is set, it gets each piece of the body but the last, in place of `take_body`.
        self.on_piece: Callable[[bytes], None] | None = None
        self._expects_body = expects_body
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )
        self._transport: asyncio.Transport | None = None
        self._early: list[bytes] = []
        self._body = b""
        # Received since the last of the body: a head, or trailers.
        self._other_bytes = 0
        self._is_reading, self._stays_open = True, False
        self._can_write = asyncio.Event()
        self._changed = asyncio.Event()

    def write(self, data: bytes) -> None:
        if self._transport is None:
            self._early.append(data)
        elif not self._transport.is_closing():
            self._transport.write(data)

    async def wait_until_writable(self) -> None:
        await self._can_write.wait()

    async def wait_for_news(self) -> None:
        """Returns at once if there has been any since the last call."""
        await self._changed.wait()
        self._changed.clear()

    def notify(self) -> None:
        self._changed.set()

    def take_body(self) -> bytes:
        """What has arrived of it."""
        body, self._body = self._body, b""
        if not self._is_reading and self._transport and not self._transport.is_closing():
            self._is_reading = True
            self._transport.resume_reading()
        return body

    def reusable_transport(self) -> asyncio.Transport | None:
        """If both messages are whole. This object then closes it if anything more arrives."""
        transport = self._transport
        if not (self.is_sent and self._stays_open and self._parser and transport):
            return None
        self._parser = None
        return transport if self._is_reading and not transport.get_write_buffer_size() else None

    def close(self, error: type[UpstreamError] = UpstreamBroke) -> None:
        """That is how the upstream learns to stop. What is unsent is dropped, since an upstream
        that does not read would hold it up."""
        if not self.has_ended:
            self.error = self.error or error
        self._parser = self.on_piece = None
        if self._transport is not None:
            self._transport.abort()
        self._changed.set()

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._parser is None:
            return self._transport.abort()
        self._can_write.set()
        early, self._early = self._early, []
        return self._transport.writelines(early)

    def data_received(self, data: bytes) -> None:
        if (parser := self._parser) is None:
            self.close()
            return
        self._other_bytes += len(data)
        try:
            parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()
        if self.on_piece is not None and self._body and not self.has_ended:
            piece, self._body = self._body, b""
            self.on_piece(piece)
        elif self._other_bytes > MAX_HEAD_BYTES:
            self.close()
        elif self.status is not None:
            self._changed.set()
            if len(self._body) > _MAX_UNSENT_BYTES and self._parser and self._transport:
                self._is_reading = False
                self._transport.pause_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self.has_ended |= self.ends_by_closing and error is None and self.error is None
        self.close()

    def pause_writing(self) -> None:
        self._can_write.clear()

    def resume_writing(self) -> None:
        self._can_write.set()

    # What the parser calls.

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.status is None:
            self.headers.append((name.lower(), value.rstrip()))

    def on_headers_complete(self) -> None:
        if self._parser is None or self.status is not None:
            return
        status, found = self._parser.get_status_code(), dict(self.headers)
        if status < 200:
            self.headers = []
        elif status < 600:
            self.status, self._other_bytes = status, 0
            if status in (204, 304):  # our server would wait for a body of that length
                self.headers = [one for one in self.headers if one[0] != b"content-length"]
            self.has_ended = not self._expects_body or status in (204, 304)
            is_chunked = b"chunked" in found.get(b"transfer-encoding", b"").lower()
            self.ends_by_closing = not (is_chunked or b"content-length" in found)
        else:
            self.close()

    def on_body(self, piece: bytes) -> None:
        if not self.has_ended:
            self._body += piece
            self._other_bytes = 0

    def on_message_complete(self) -> None:
        self.has_ended = self.status is not None
        self._stays_open = self.has_ended and bool(
            self._parser and self._parser.should_keep_alive()
        )
