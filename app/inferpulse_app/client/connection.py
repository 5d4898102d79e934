"""HTTP to one node. Whatever goes wrong becomes a `NodeError` that names the cause."""

import errno
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Self, TypeVar

import aiohttp
import msgspec
from yarl import URL

from inferpulse_app.client.address import Address
from inferpulse_app.client.errors import (
    NodeError,
    NodeUnreachable,
    OtherNodeAnswered,
)
from inferpulse_app.client.lookup import FixedResolver
from inferpulse_app.client.token import TokenFinder
from inferpulse_app.exits import Exit
from inferpulse_app.records.schema import Parsed, parse

TIMEOUT_S = 5.0
MAX_RESPONSE_BYTES = 32 * 2**20
REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=TIMEOUT_S)
# Behind a load balancer, a request is repeated until it reaches the node that it is meant for.
MAX_TRIES = 50
_EXIT_BY_ERROR_CODE = {
    "bad_parameter": Exit.USAGE,
    "history_off": Exit.UNWELL,
    "history_unavailable": Exit.UNWELL,
    "not_found": Exit.NOT_FOUND,
    "no_admin_token": Exit.NO_ACCESS,
    "no_companion": Exit.UNWELL,
    "no_drain": Exit.UNWELL,
    "stopping": Exit.UNWELL,
    "too_many_streams": Exit.UNWELL,
}

T = TypeVar("T")
Query = Mapping[str, str | int | None]


class _ErrorDetail(msgspec.Struct):
    code: str
    message: str


class _ErrorResponse(msgspec.Struct):
    error: _ErrorDetail


class Connection:
    def __init__(self, address: Address, tokens: TokenFinder) -> None:
        self.address = address
        # Two running nodes have answered at this address.
        self.is_load_balancer = False
        self._tokens = tokens
        # Once it is known, any other node refuses our requests.
        self._node_id: str | None = None

    async def __aenter__(self) -> Self:
        ip = self.address.ip
        connector = None if ip is None else aiohttp.TCPConnector(resolver=FixedResolver(ip))
        # Proxy variables and .netrc stay out of it: the token goes to the node and nowhere else.
        self._session = aiohttp.ClientSession(connector=connector, trust_env=False)
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._session.close()

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        query: Query,
        timeout: aiohttp.ClientTimeout,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a 200 response with its body unread. Any other status raises."""
        if self.address.lookup_error is not None:
            raise NodeUnreachable(self.address, f"cannot be reached: {self.address.lookup_error}.")
        headers = dict(headers or {})
        if (token := self._tokens.for_node(self.address)) is not None:
            headers["Authorization"] = f"Bearer {token.secret}"
        if self._node_id is not None:
            headers["x-pulse-node"] = self._node_id
        given = {name: value for name, value in query.items() if value is not None}
        try:
            # As encoded, so that an id such as `..` stays an id.
            url = URL(f"{URL(self.address.url)}{path}", encoded=True).with_query(given)
            for tried in range(MAX_TRIES):
                async with self._session.request(
                    method, url, headers=headers, timeout=timeout, allow_redirects=False
                ) as response:
                    if response.status == 200:
                        self.is_load_balancer |= tried > 0
                        yield response
                        return
                    failure = self._error_from_response(response.status, await self._read(response))
                if not isinstance(failure, OtherNodeAnswered):
                    self.is_load_balancer |= tried > 0
                    break
            raise failure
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
        query: Query | None = None,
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
            if problem.code == "other_node":
                return OtherNodeAnswered(self.address)
            if problem.code in _EXIT_BY_ERROR_CODE:
                why = f"says: {problem.message[:500]}"
                return NodeError(_EXIT_BY_ERROR_CODE[problem.code], self.address, why)
        redirect = ", a redirect, which is never followed" if 300 <= status < 400 else ""
        return self.not_inferpulse_error(f"HTTP {status}{redirect}")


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
