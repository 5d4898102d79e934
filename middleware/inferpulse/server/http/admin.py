"""The routes under `/pulse`. The server checks the token and drains, and forwards the rest."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inferpulse.common.responses import HttpError, Query, json_response
from inferpulse.common.secret_files import TOKEN_FILE
from inferpulse.dashboard.routes import Dashboard
from inferpulse.parsing.values import parse_duration, parse_switch
from inferpulse.schema.messages import QUERY_PATHS
from inferpulse.server.http.forwarding import CompanionAway, Forwarder, wait_for_disconnect
from inferpulse.server.http.send_wrapper import NODE_HEADER
from inferpulse.server.http.tokens import Tokens
from inferpulse.server.node.work import summarize
from inferpulse.server.runtime import Runtime

# What follows one of these is an id, which may hold slashes.
_COLLECTIONS = ("/requests/", "/incidents/")

Handler = Callable[[Request, str], Awaitable[ASGIApp]]


class Admin:
    def __init__(self, runtime: Runtime, forwarder: Forwarder, tokens: Tokens) -> None:
        self._runtime = runtime
        self._forwarder = forwarder
        self._node = runtime.node
        self._node_id = runtime.node_id
        self._tokens = tokens
        self._dashboard = Dashboard(runtime.config.pulse_path)
        self._routes: dict[str, dict[str, Handler]] = {
            **{path: {"GET": self._forward} for path in QUERY_PATHS},
            "/drain": {"POST": self._drain, "DELETE": self._resume},
        }

    async def respond_to(self, request: Request, path: str) -> ASGIApp | None:
        """`path` follows the prefix. `None` leaves a path that is not ours to the app."""
        collection = next((name for name in _COLLECTIONS if path.startswith(name)), "")
        item_id = path.removeprefix(collection) if collection else ""
        path_asked = path if item_id else path.rstrip("/")
        methods = self._routes.get(collection if item_id else path_asked)
        if methods is None:
            return await self._dashboard.respond_to(request, path)
        try:
            await self._authorize(request)
            self._check_node(request)
            if request.method not in methods:
                allowed = ", ".join(methods)
                raise HttpError(405, "method_not_allowed", f"Use {allowed}.", {"allow": allowed})
            answer = await methods[request.method](request, path_asked)
        except HttpError as error:
            answer = error.response
        return partial(self._send_with_node, answer)

    async def _authorize(self, request: Request) -> None:
        await self._tokens.load()
        if not self._tokens.has_admin_token:
            message = "No admin token could be stored. Set admin_token or a writable state_dir."
            raise HttpError(503, "no_admin_token", message)
        if not self._tokens.is_admin(request.scope):
            raise HttpError(
                401,
                "unauthorized",
                "Send the admin token as `Authorization: Bearer TOKEN`. It is not the serving API "
                f"key: it is the admin_token setting, or else the file {TOKEN_FILE} in state_dir "
                "(~/.local/state/inferpulse by default).",
                {"www-authenticate": "Bearer"},
            )

    def _check_node(self, request: Request) -> None:
        """Behind a load balancer, a caller can say which node it means."""
        meant = request.headers.get(NODE_HEADER.decode(), "").strip()
        if meant and meant != self._node_id:
            # On a new connection, the next try may reach another replica.
            can_close = request.scope.get("http_version", "1.1").startswith("1")
            message = f"This is node {self._node_id}, not {meant[:32]!r}. Nothing was done."
            raise HttpError(
                409, "other_node", message, {"connection": "close"} if can_close else {}
            )

    async def _send_with_node(
        self, answer: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        async def add_header(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (NODE_HEADER, self._node_id.encode())]
            await send(message)

        await answer(scope, receive, add_header)

    async def _forward(self, request: Request, path: str) -> ASGIApp:
        if path == "/events" and self._forwarder.is_closing:
            raise HttpError(503, "stopping", "The server is stopping.")
        headers = [header for header in request.scope["headers"] if header[0] == b"last-event-id"]
        try:
            return await self._forwarder.ask(path, request.scope.get("query_string", b""), headers)
        except CompanionAway:
            if path == "/state":
                return json_response(self._own_state())
            message = "The companion, which keeps the node's records, is not answering."
            raise HttpError(503, "no_companion", message, {"retry-after": "2"}) from None

    def _own_state(self) -> dict[str, Any]:
        """What only the companion knows is left out, and a warning says so."""
        runtime, link = self._runtime, self._runtime.link
        state = runtime.status().as_state(runtime.node_name, self._node_id, runtime.clock.unix())
        state["node"]["warnings"]["companion"] = (
            "the companion is not answering, so this lacks devices, incidents and more"
        )
        pid = None if link.process is None else link.process.pid
        placement = "thread" if link.process is None else "process"
        state["companion"] = {"placement": placement, "pid": pid, "lost_facts": link.lost_facts}
        return state

    async def _drain(self, request: Request, _: str) -> Response:
        if self._runtime.engine.facts.front_end == "unseen":
            message = "No request passes through this node, so it cannot drain. Stop the engine."
            raise HttpError(501, "no_drain", message)
        query = Query(request.query_params, ("wait", "timeout"))
        wait, timeout = query.one("wait", parse_switch), query.one("timeout", parse_duration)
        self._node.drain.begin(timeout)
        await self._share_drain()
        if wait:
            waits = [asyncio.create_task(self._node.drain.wait())]
            waits.append(asyncio.create_task(wait_for_disconnect(request.receive)))
            try:
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in waits:
                    task.cancel()
        return await self._drain_report()

    async def _resume(self, request: Request, _: str) -> Response:
        Query(request.query_params, ())
        if not self._node.drain.resume():
            raise HttpError(409, "stopping", "The server was told to stop, and cannot resume.")
        await self._share_drain()
        return await self._drain_report()

    async def _share_drain(self) -> None:
        if (peers := self._runtime.peer_sync) is not None:
            await peers.share_drain()

    async def _drain_report(self) -> Response:
        node, peers = self._node, self._runtime.peer_sync
        theirs = [] if peers is None else await asyncio.to_thread(peers.remaining_work)
        remaining = summarize([*node.drain.remaining_work(), *theirs])
        finished, cut = node.drain.counts
        return json_response(
            {
                "status": node.health.status,
                "reasons": node.health.reasons,
                "in_flight": node.totals().in_flight,
                "finished": finished,
                "cut": cut,
                "remaining": remaining,
            }
        )
