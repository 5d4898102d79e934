"""The ASGI middleware: decides which requests are ours, which are tracked, and which just pass."""

import itertools
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inferpulse.common.clock import Clock, on_event_loop
from inferpulse.common.diagnosis import diagnose
from inferpulse.config import Config
from inferpulse.engines import Adapter, Engine
from inferpulse.pulse import Pulse
from inferpulse.server.http.exchange import Exchange
from inferpulse.server.http.metrics_route import serve_metrics
from inferpulse.server.http.server_spans import SERVER_SEND, layers_of
from inferpulse.server.http.serving import Lifecycle, StartedNode
from inferpulse.server.http.untracked import pass_through
from inferpulse.server.node.availability import Availability
from inferpulse.server.wire.routes import METHODS, RouteTable

TRACKED = "inferpulse.tracked"
_PING_PATH = "/ping"
# Each worker builds its apps in the same order, which is how one finds the same app in the others.
_ordinals = itertools.count()


class Ready(NamedTuple):
    availability: Availability
    # Of the generated admin token, if there is one.
    token_file: Path | None
    scope: Scope


class Middleware:
    """Wraps any ASGI app. `clock` is for tests: see `inferpulse.testing.ManualClock`."""

    # For its companion, even with no engine and no other workers.
    _prefers_process = False
    # In place of the installed adapters.
    _make_adapter: Callable[[Engine], Adapter] | None = None

    def __init__(
        self, app: ASGIApp, config: Config | None = None, *, clock: Clock | None = None
    ) -> None:
        self.app = app
        self.pulse = Pulse(config, clock=clock)
        config = self.pulse.config
        self._routes = RouteTable(config.inference_paths)
        health = config.health_path
        self._probes = {health: False, f"{health}/ready": False, f"{health}/live": True}
        self._ordinal = next(_ordinals)
        self._serving: Lifecycle | None = None
        self._makes_server_span = False
        # FastAPI puts its own `root_path` in the scope, but only once it has been called.
        self._inner_app = next((one for one in layers_of(app) if isinstance(one, Starlette)), None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        send_chunk = scope.pop(SERVER_SEND, send) if self._makes_server_span else send
        if scope["type"] not in ("http", "websocket", "lifespan") or not on_event_loop():
            return await self.app(scope, receive, send)
        if scope["type"] == "lifespan":
            return await self._lifespan(scope, receive, send)
        serving, exchange, handler = self._get_serving(), None, self.app
        try:
            if (node := serving.node) is None:
                node = await serving.open(scope)
            serving.bind_to_loop(node)
            path, method = self._route_path(scope), scope.get("method", "")
            # An outer inferpulse may already track it, when a wrapped app is mounted in another.
            is_warm_up = serving.runtime.engine.is_warming_up() and _is_from_this_host(scope)
            tracks = TRACKED not in scope and not is_warm_up
            route = self._routes.match(path, method) if tracks else None
            node.tokens.withhold(scope, is_inference=route is not None)
            if route is not None:
                scope[TRACKED] = True
                exchange = Exchange(node.services, route, path, scope, receive, send, send_chunk)
            else:
                handler = await self._choose_handler(serving, node, scope, receive, path)
                if tracks and method in METHODS and getattr(handler, "func", None) is pass_through:
                    send = node.route_hints.watch(path, scope, send)
        except Exception as error:
            serving.runtime.errors.record("routing", error)
        return await (exchange.run(self.app) if exchange else handler(scope, receive, send))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_serving": None}

    def _note_server_span(self) -> None:
        """`instrument` has put OpenTelemetry's instrumentation around this middleware."""
        self._makes_server_span = True

    def _get_serving(self) -> Lifecycle:
        if self._serving is None or self._serving.runtime.pid != os.getpid():
            self._serving = Lifecycle(
                self.pulse,
                self.app,
                self._ordinal,
                shares_provider=self._makes_server_span,
                prefers_process=self._prefers_process,
                make_adapter=self._make_adapter,
            )
        return self._serving

    def _route_path(self, scope: Scope) -> str:
        """The path as the app's router sees it. Servers differ on whether it includes the root."""
        path: str = scope["path"]
        root = (getattr(self._inner_app, "root_path", "") or scope.get("root_path", "")).rstrip("/")
        return path[len(root) :] if root and path.startswith(f"{root}/") else path

    async def _choose_handler(
        self, serving: Lifecycle, node: StartedNode, scope: Scope, receive: Receive, path: str
    ) -> ASGIApp:
        method, config, route = scope.get("method"), self.pulse.config, path.rstrip("/")
        if method in ("GET", "HEAD"):
            if (liveness := self._probes.get(route)) is not None:
                return await node.readiness.respond(scope, liveness=liveness)
            if route == config.metrics_path:
                notices, request = serving.runtime.notices, Request(scope)
                private = node.tokens.may_scrape_callers(scope)
                return await serve_metrics(notices, node.forwarder, self.app, request, private)
            if route == config.app_health_path:
                return self.app
        if method in ("GET", "HEAD", "POST") and route == _PING_PATH:
            return await node.readiness.respond_to_ping(scope) or self.app
        if method is not None and path.startswith(config.pulse_path):
            rest = path.removeprefix(config.pulse_path)
            if (ours := await node.admin.respond_to(Request(scope, receive), rest)) is not None:
                return ours
        return partial(pass_through, self.app, serving.runtime.node, path)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        serving = self._get_serving()
        errors = serving.runtime.errors

        async def watch_receive() -> Message:
            message = await receive()
            if message["type"] == "lifespan.startup":
                with errors.guard("start_up"):
                    serving.start()
            return message

        async def watch_send(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                with errors.guard("start_up"):
                    node = await serving.open(scope, receive)
                    await node.tokens.load()
                    await node.readiness.wait_for_results()
                    self._on_ready(Ready(serving.runtime.availability, node.tokens.file, scope))
            else:
                with errors.guard("shutdown"):
                    if message["type"] == "lifespan.startup.failed":
                        # Starlette sends this from inside its `except`.
                        serving.runtime.failures.startup_failed(diagnose(sys.exception()), "wire")
                    await serving.close()
                self._serving = None
            await send(message)

        await self.app(scope, watch_receive, watch_send)

    def _on_ready(self, ready: Ready) -> None:
        """Overridden by `serve` and `proxy`, to print their start-up banner."""


def _is_from_this_host(scope: Scope) -> bool:
    """An engine sends its warm-up requests from this host, so another host's are real."""
    client, server = scope.get("client"), scope.get("server")
    return not (client and server) or client[0] in (server[0], "127.0.0.1", "::1")
