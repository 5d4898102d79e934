"""One node's admin routes. Whatever goes wrong becomes a `CommandError` that names the cause."""

import asyncio
import errno
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from inferpulse.events.event import SCHEMA_VERSION
from inferpulse_app.client.address import Address, parse_address
from inferpulse_app.client.token import TokenFinder
from inferpulse_app.commands.common import DEFAULT_URL
from inferpulse_app.exits import CommandError, Exit
from inferpulse_app.records.schema import DrainReport, Parsed, State, Timeline, UsageReport, parse

TIMEOUT_S = 5.0
MAX_RESPONSE_BYTES = 32 * 2**20
_MAX_TRACE_BYTES = 2**30
REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=TIMEOUT_S)
_TRACE_TIMEOUT = aiohttp.ClientTimeout(total=60, connect=TIMEOUT_S)
_CONNECT_ONLY_TIMEOUT = aiohttp.ClientTimeout(connect=TIMEOUT_S)
_EXIT_BY_ERROR_CODE = {
    "bad_parameter": Exit.USAGE,
    "not_found": Exit.NOT_FOUND,
    "no_admin_token": Exit.NO_ACCESS,
    "stopping": Exit.UNWELL,
    "too_many_streams": Exit.UNWELL,
}

T = TypeVar("T")


class NodeError(CommandError):
    # True if nothing listens on the port; false for an unhealthy or unrelated server.
    connection_refused = False

    def __init__(self, code: Exit, address: Address, why: str) -> None:
        super().__init__(code, f"{address.label} {why}")
        self.why = why


class NodeUnreachable(NodeError):
    def __init__(self, address: Address, why: str, *, connection_refused: bool = False) -> None:
        super().__init__(Exit.NO_NODE, address, why)
        self.connection_refused = connection_refused


class _ErrorDetail(msgspec.Struct):
    code: str
    message: str


class _ErrorResponse(msgspec.Struct):
    error: _ErrorDetail


class _RequestList(msgspec.Struct):
    requests: list[dict[str, Any]]


class NodeClient:
    def __init__(self, url: str | None, tokens: TokenFinder) -> None:
        self.address = parse_address(DEFAULT_URL if url is None else url)
        self._tokens = tokens

    async def __aenter__(self) -> Self:
        # Proxy variables and .netrc stay out of it: the token goes to the node and nowhere else.
        self._session = aiohttp.ClientSession(trust_env=False)
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._session.close()

    async def state(self) -> Parsed[State]:
        answer = await self._json("GET", "/state")
        version = answer.get("v") if isinstance(answer, dict) and "instance" in answer else None
        if version not in (None, SCHEMA_VERSION):
            why = f"speaks format {version!r:.20}, and this release reads {SCHEMA_VERSION}."
            raise NodeError(Exit.NO_NODE, self.address, why)
        return self.parse(answer, State)

    async def requests(self, **query: str | int | None) -> list[Parsed[Timeline]]:
        listing = self.parse(await self._json("GET", "/requests", _given(query)), _RequestList)
        return [self.parse(raw, Timeline) for raw in listing.value.requests]

    async def timeline(self, any_id: str) -> Parsed[Timeline]:
        path = f"/requests/{quote(any_id, safe='', errors='replace')}"
        return self.parse(await self._json("GET", path), Timeline)

    async def usage(self, tenant: str | None) -> Parsed[UsageReport]:
        return self.parse(
            await self._json("GET", "/usage", _given({"tenant": tenant})), UsageReport
        )

    async def trace(self, last_s: float | None, tenant: str | None) -> bytes:
        query = _given({"last": None if last_s is None else f"{last_s:f}", "tenant": tenant})
        async with self.open("GET", "/trace", query, _TRACE_TIMEOUT) as response:
            content = await self._read(response, _MAX_TRACE_BYTES)
        if not content.startswith(b'{"traceEvents"'):
            raise self.not_inferpulse_error("not a trace")
        return content

    async def drain(self, *, wait: bool, timeout: float | None) -> Parsed[DrainReport]:
        query = {"wait": str(wait), **({} if timeout is None else {"timeout": f"{timeout:f}"})}
        answer = await self._json(
            "POST", "/drain", query, _CONNECT_ONLY_TIMEOUT if wait else REQUEST_TIMEOUT
        )
        return self.parse(answer, DrainReport)

    async def resume(self) -> Parsed[DrainReport]:
        return self.parse(await self._json("DELETE", "/drain"), DrainReport)

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        query: Mapping[str, str | int],
        timeout: aiohttp.ClientTimeout,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a 200 response with its body unread. Any other status raises."""
        headers = dict(headers or {})
        if (token := self._tokens.for_node(self.address)) is not None:
            headers["Authorization"] = f"Bearer {token.secret}"
        try:
            # As encoded, so that an id such as `..` stays an id.
            url = URL(f"{URL(self.address.url)}{path}", encoded=True).with_query(query)
            async with self._session.request(
                method, url, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise self._error_from_response(response.status, await self._read(response))
                yield response
        except TimeoutError:
            why = f"did not answer in {timeout.total or timeout.sock_read or TIMEOUT_S:.0f} s."
            raise NodeUnreachable(self.address, why) from None
        except aiohttp.ClientError as error:
            why = f"cannot be reached: {describe_network_error(error)}."
            connection_refused = getattr(error, "errno", None) == errno.ECONNREFUSED
            raise NodeUnreachable(
                self.address, why, connection_refused=connection_refused
            ) from None

    def parse(self, raw: Any, schema: type[T]) -> Parsed[T]:
        try:
            return parse(raw, schema)
        except msgspec.ValidationError as error:
            raise self.not_inferpulse_error(str(error)) from None

    def decode(self, body: bytes) -> Any:
        try:
            return msgspec.json.decode(body)
        except (ValueError, RecursionError):
            raise self.not_inferpulse_error("not JSON") from None

    def not_inferpulse_error(self, evidence: str) -> NodeError:
        path = URL(self.address.url).path
        why = f"does not answer as inferpulse under {path} ({evidence})."
        return NodeError(Exit.NO_NODE, self.address, f"{why} A path in --url names pulse_path.")

    async def _json(
        self,
        method: str,
        path: str,
        query: Mapping[str, str | int] | None = None,
        timeout: aiohttp.ClientTimeout = REQUEST_TIMEOUT,
    ) -> Any:
        async with self.open(method, path, query or {}, timeout) as response:
            return self.decode(await self._read(response))

    async def _read(
        self, response: aiohttp.ClientResponse, limit: int = MAX_RESPONSE_BYTES
    ) -> bytes:
        body = bytearray()
        async for chunk in response.content.iter_any():
            body += chunk
            if len(body) > limit:
                raise self.not_inferpulse_error(f"more than {limit // 2**20} MiB")
        return bytes(body)

    def _error_from_response(self, status: int, body: bytes) -> NodeError:
        with suppress(ValueError, RecursionError):
            problem = msgspec.json.decode(body, type=_ErrorResponse).error
            if problem.code == "unauthorized":
                why = self._tokens.explain_unauthorized(self.address)
                return NodeError(Exit.NO_ACCESS, self.address, why)
            if problem.code in _EXIT_BY_ERROR_CODE:
                why = f"says: {problem.message[:500]}"
                return NodeError(_EXIT_BY_ERROR_CODE[problem.code], self.address, why)
        redirect = ", a redirect, which is never followed" if 300 <= status < 400 else ""
        return self.not_inferpulse_error(f"HTTP {status}{redirect}")


def _given(query: Mapping[str, str | int | None]) -> dict[str, str | int]:
    return {name: value for name, value in query.items() if value is not None}


def with_node(
    url: str | None, token_file: Path | None, work: Callable[[NodeClient], Awaitable[T]]
) -> T:
    async def run() -> T:
        async with NodeClient(url, TokenFinder(token_file)) as node:
            return await work(node)

    return asyncio.run(run())


def describe_network_error(error: aiohttp.ClientError) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its TLS certificate is not trusted"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientResponseError):
        return "its answer is not HTTP"
    if isinstance(error, aiohttp.InvalidURL):
        return "that is not a valid address"
    if isinstance(error, OSError) and error.errno:
        # The resolver's codes are negative, and are not the system's.
        return (os.strerror(error.errno) if error.errno > 0 else "no such host").lower()
    if isinstance(error, aiohttp.ClientConnectorError):
        return "no connection could be made"
    return "the connection was closed"
