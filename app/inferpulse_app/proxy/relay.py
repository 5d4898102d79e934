"""The ASGI app that hands each request to the upstream, for as long as its client stays."""

import asyncio
import re
import secrets
from collections.abc import Callable, Collection

from starlette.types import Receive, Scope, Send

from inferpulse.server.http.refusals import send_problem
from inferpulse.server.http.servers import run_empty_lifespan
from inferpulse.server.wire.dialect import Problem, Route
from inferpulse.server.wire.dialects import ollama, openai
from inferpulse.server.wire.routes import RouteTable
from inferpulse_app.proxy import headers
from inferpulse_app.proxy.download import Download
from inferpulse_app.proxy.headers import Headers
from inferpulse_app.proxy.upload import Edit, upload
from inferpulse_app.proxy.upstream import ClientLeft, Connection, Upstream, UpstreamError

NO_TUNNELS = Problem(501, "not_supported", "The proxy does not carry WebSockets or CONNECT.")
BAD_TARGET = Problem(400, "bad_target", "The request target must be a path that starts with /.")
BAD_HEADER = Problem(400, "bad_header", "A header holds a control character.")
LOOP = Problem(508, "loop_detected", "The proxy's upstream leads back to the proxy.")

_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")

# For a tracked request: its headers as they should go on, and what edits its body.
Tag = Callable[[Headers], tuple[Headers, Edit | None]]


class Relay:
    def __init__(
        self,
        upstream: Upstream,
        routes: RouteTable,
        allowed_hosts: Collection[str] | None,
        tag: Tag | None,
    ) -> None:
        self._upstream = upstream
        self._routes = routes
        self._allowed_hosts = allowed_hosts and set(map(headers.host_name, allowed_hosts))
        self._tag = tag
        self._via = f"inferpulse-{secrets.token_hex(4)}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await run_empty_lifespan(receive, send)
            return
        route = self._routes.match(scope["path"], scope["method"])
        if (problem := self._validate(scope)) is not None:
            await _send_error(problem, route, scope, send)
            return
        connection = Connection(expects_body=scope["method"] != "HEAD")
        connecting = asyncio.create_task(self._upstream.connect(connection))
        uploading = asyncio.create_task(self._upload(connection, scope, route, receive))
        try:
            while connection.status is None:
                if connection.error is not None:
                    raise connection.error
                await connection.wait_for_news()
            incoming = headers.for_client(connection.headers, self._upstream.address)
            await Download(connection, route.dialect if route else None, send).run(incoming)
        except ClientLeft:
            pass
        except UpstreamError as error:
            # From inside the handler, so that the middleware notes the error's type.
            await _send_error(error.problem, route, scope, send)
        finally:
            connection.close()
            connecting.cancel()
            uploading.cancel()

    def _validate(self, scope: Scope) -> Problem | None:
        received = scope["headers"]
        if scope["method"] == "CONNECT" or b"websocket" in headers.list_items(received, b"upgrade"):
            return NO_TUNNELS
        if not scope["raw_path"].startswith(b"/"):
            return BAD_TARGET
        if any(_CONTROL_CHARACTER.search(value) for _, value in received):
            return BAD_HEADER
        if any(hop.endswith(self._via) for hop in headers.list_items(received, b"via")):
            return LOOP
        return None

    async def _upload(
        self, connection: Connection, scope: Scope, route: Route | None, receive: Receive
    ) -> None:
        try:
            # The upstream judges a foreign host by its own rules, as it would with no proxy.
            allowed = self._allowed_hosts
            is_foreign = allowed is None or headers.has_foreign_host(scope, allowed)
            outgoing = headers.for_upstream(
                scope, self._upstream.address, self._via, tracked=bool(route), keeps_host=is_foreign
            )
            outgoing, edit = self._tag(outgoing) if self._tag and route else (outgoing, None)
            await upload(connection, scope, outgoing, receive, edit)
        finally:
            connection.close(ClientLeft)


async def _send_error(problem: Problem, route: Route | None, scope: Scope, send: Send) -> None:
    # Ollama's clients read `error` as a string on all of its routes, tracked or not.
    by_prefix = ollama.DIALECT if scope["path"].startswith("/api/") else openai.DIALECT
    dialect = route.dialect if route else by_prefix
    origin = dict(scope["headers"]).get(b"origin")
    await send_problem(send, dialect, problem, [], retry_after_s=1, origin=origin, can_close=False)
