"""The routes under `/pulse`."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inferpulse.asgi.dashboard import Dashboard
from inferpulse.asgi.event_stream import EventStreams, wait_for_disconnect
from inferpulse.asgi.request_routes import RequestRoutes
from inferpulse.asgi.responses import HttpError, Query, json_response
from inferpulse.asgi.send_wrapper import NODE_HEADER
from inferpulse.asgi.tokens import Tokens
from inferpulse.config import Config
from inferpulse.config.parsers import parse_duration, parse_switch
from inferpulse.export.node_api import NodeApi
from inferpulse.node.controller import Node
from inferpulse.node.work import summarize
from inferpulse.storage.history.queries import HistoryUnavailable
from inferpulse.storage.secret_files import TOKEN_FILE

# What follows one of these is an id, which may hold slashes.
_COLLECTIONS = ("/requests/", "/incidents/")

Handler = Callable[[Request, str], Awaitable[ASGIApp]]


class Admin:
    def __init__(
        self,
        config: Config,
        api: NodeApi,
        requests: RequestRoutes,
        node: Node,
        node_id: str,
        tokens: Tokens,
    ) -> None:
        self.streams = EventStreams()
        self._api = api
        self._node = node
        self._node_id = node_id
        self._tokens = tokens
        self._dashboard = Dashboard(config.pulse_path)
        self._routes: dict[str, dict[str, Handler]] = {
            "/state": {"GET": self._state},
            "/events": {"GET": self._events},
            "/requests": {"GET": requests.list_requests},
            "/requests/": {"GET": requests.one_request},
            "/usage": {"GET": requests.usage},
            "/summary": {"GET": requests.summary},
            "/trend": {"GET": requests.trend},
            "/trace": {"GET": requests.trace},
            "/incidents/": {"GET": self._one_incident},
            "/drain": {"POST": self._drain, "DELETE": self._resume},
        }

    async def respond_to(self, request: Request, path: str) -> ASGIApp | None:
        """`path` follows the prefix. `None` leaves a path that is not ours to the app."""
        collection = next((name for name in _COLLECTIONS if path.startswith(name)), "")
        item_id = path.removeprefix(collection) if collection else ""
        methods = self._routes.get(collection if item_id else path.rstrip("/"))
        if methods is None:
            return await self._dashboard.respond_to(request, path)
        try:
            await self._authorize(request)
            self._check_node(request)
            if request.method not in methods:
                allowed = ", ".join(methods)
                raise HttpError(405, "method_not_allowed", f"Use {allowed}.", {"allow": allowed})
            answer = await methods[request.method](request, item_id)
        except HttpError as error:
            answer = error.response
        except HistoryUnavailable as error:
            answer = HttpError(503, "history_unavailable", f"There is no answer: {error}.").response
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

    async def _state(self, request: Request, _: str) -> Response:
        Query(request.query_params, ())
        return json_response(await self._api.state())

    async def _events(self, request: Request, _: str) -> ASGIApp:
        return await self.streams.respond_to(request, self._api)

    async def _one_incident(self, request: Request, incident_id: str) -> Response:
        Query(request.query_params, ())
        if (entry := await self._api.incident(incident_id)) is None:
            message = f"No incident that is kept has the id {incident_id[:128]!r}."
            raise HttpError(404, "not_found", message)
        try:
            content = await asyncio.to_thread(Path(entry["path"]).read_bytes)
        except OSError as error:
            message = f"The incident's file cannot be read: {error}."
            raise HttpError(404, "not_found", message) from None
        # Not decoded: the file can be megabytes long, and parsing it would hold the GIL.
        return json_response(msgspec.Raw(content.rstrip()))

    async def _drain(self, request: Request, _: str) -> Response:
        query = Query(request.query_params, ("wait", "timeout"))
        wait, timeout = query.one("wait", parse_switch), query.one("timeout", parse_duration)
        await self._api.drain(timeout)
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
        if not await self._api.resume():
            raise HttpError(409, "stopping", "The server was told to stop, and cannot resume.")
        return await self._drain_report()

    async def _drain_report(self) -> Response:
        remaining = summarize(await self._api.remaining_work())
        node = self._node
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
