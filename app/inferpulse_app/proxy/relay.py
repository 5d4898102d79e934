"""The ASGI app that hands each request to the upstream, for as long as its client stays."""

import asyncio
import re
import secrets
from collections.abc import Callable, Collection
from contextlib import suppress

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
from inferpulse_app.proxy.upstream import Connection, Upstream, UpstreamError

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
        # The upstream judges a foreign host by its own rules, as it would with no proxy.
        upstream, allowed = self._upstream, self._allowed_hosts
        is_foreign = allowed is None or headers.has_foreign_host(scope, allowed)
        outgoing = headers.for_upstream(
            scope, upstream.address, self._via, tracked=bool(route), keeps_host=is_foreign
        )
        outgoing, edit = self._tag(outgoing) if self._tag and route else (outgoing, None)
        connection = Connection(expects_body=scope["method"] != "HEAD")
        tasks = (
            []
            if upstream.reuse(connection)
            else [asyncio.create_task(upstream.connect(connection))]
        )
        try:
            # This task does the reading, since the middleware would otherwise start one for that.
            async with asyncio.timeout(None) as until_answered:
                answering = self._answer(connection, scope, route, send, until_answered)
                tasks.append(asyncio.create_task(answering))
                await upload(connection, scope, outgoing, receive, edit)
        except TimeoutError:
            tasks[-1].result()
        else:
            if connection.has_ended and not tasks[-1].done():
                await tasks[-1]  # a server says that the client has left once the answer is whole
        finally:
            upstream.release(connection)
            for task in tasks:
                task.cancel()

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

    async def _answer(
        self,
        connection: Connection,
        scope: Scope,
        route: Route | None,
        send: Send,
        reading: asyncio.Timeout,
    ) -> None:
        """Unless it has sent a whole answer, it ends the wait for the client in `reading`."""
        is_whole = False
        try:
            while connection.status is None:
                if connection.error is not None:
                    raise connection.error
                await connection.wait_for_news()
            incoming = headers.for_client(connection.headers, self._upstream.address)
            is_whole = await Download(connection, route.dialect if route else None, send).run(
                incoming
            )
        except UpstreamError as error:
            # From inside the handler, so that the middleware notes the error's type.
            await _send_error(error.problem, route, scope, send)
        finally:
            if not (is_whole and connection.is_sent):
                with suppress(RuntimeError):  # that wait is over already
                    reading.reschedule(0)


async def _send_error(problem: Problem, route: Route | None, scope: Scope, send: Send) -> None:
    # Ollama's clients read `error` as a string on all of its routes, tracked or not.
    by_prefix = ollama.DIALECT if scope["path"].startswith("/api/") else openai.DIALECT
    dialect = route.dialect if route else by_prefix
    origin = dict(scope["headers"]).get(b"origin")
    await send_problem(send, dialect, problem, [], retry_after_s=1, origin=origin, can_close=False)
