"""The middleware's lifecycle in one process: start-up, background tasks and the end."""

import asyncio
import contextvars
import logging
from typing import Any, NamedTuple

from starlette.types import ASGIApp, Receive, Scope

from inferpulse.asgi.admin import Admin
from inferpulse.asgi.app_health import AppHealth
from inferpulse.asgi.readiness import Readiness
from inferpulse.asgi.request_routes import RequestRoutes
from inferpulse.asgi.request_services import RequestServices
from inferpulse.asgi.server_spans import share_provider
from inferpulse.asgi.servers import find_supervisor, find_uvicorn, is_exiting
from inferpulse.asgi.shutdown import Shutdown, StartupDeadline
from inferpulse.asgi.tenant_source import open_callers
from inferpulse.asgi.tokens import Tokens
from inferpulse.asgi.untracked import RouteHints
from inferpulse.asgi.upload_budget import UploadBudget
from inferpulse.engines import Engine, Server
from inferpulse.engines.discovery import attach_adapter
from inferpulse.export.request_queries import RequestQueries
from inferpulse.node.agent import serve_agent
from inferpulse.pulse import Pulse
from inferpulse.runtime import NodeParts
from inferpulse.wire.request_body import BodyFields

SUBSCRIBER_FLUSH_S = 0.5
INCIDENT_SCAN_WAIT_S = 1.0


class StartedNode(NamedTuple):
    """What exists once the app has started."""

    parts: NodeParts
    services: RequestServices
    readiness: Readiness
    admin: Admin
    tokens: Tokens
    route_hints: RouteHints


class Lifecycle:
    def __init__(self, pulse: Pulse, app: ASGIApp, ordinal: int, *, shares_provider: bool) -> None:
        """With `shares_provider` we make the server span, so the app's own should nest under it."""
        self.runtime = pulse._get_runtime()
        self.node: StartedNode | None = None
        self._pulse = pulse
        self._app = app
        self._ordinal = ordinal
        self._shares_provider = shares_provider
        self._opening: asyncio.Task[StartedNode] | None = None
        self._incident_scan: asyncio.Task[None] | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._has_adapter = False
        self._server: Server | None = None
        self._shutdown: Shutdown | None = None
        self._finishing: asyncio.Task[None] | None = None

    def start(self) -> None:
        """The app's lifespan begins."""
        runtime = self.runtime
        runtime.start()
        if runtime.config.handle_signals == "auto" and (server := find_uvicorn()) is not None:
            deadline = StartupDeadline(runtime.config, server)
            runtime.ticker.each_tick(lambda now: None if self._opening else deadline.check())

    async def open(self, scope: Scope, lifespan_receive: Receive | None = None) -> StartedNode:
        """The app is ready: its lifespan has started, or it has been sent a request."""
        # A task, so that requests which arrive together all wait for the one start.
        if self._opening is None or self._opening.cancelled():
            opening = self._open(scope, lifespan_receive)
            self._opening = asyncio.create_task(opening, context=contextvars.Context())
        return await asyncio.shield(self._opening)

    async def wait_for_incidents(self) -> None:
        """So that the first state lists them, unless the disk is slow."""
        scan = self._incident_scan
        if scan is not None and scan.get_loop() is asyncio.get_running_loop():
            await asyncio.wait([scan], timeout=INCIDENT_SCAN_WAIT_S)

    def bind_to_loop(self, node: StartedNode) -> None:
        """Run our tasks on this loop. A test client may bring a new one with each request."""
        runtime, config = self.runtime, self.runtime.config
        if runtime.loop is not None and runtime.loop.is_running() and self._tasks:
            return
        runtime.serve_on(asyncio.get_running_loop())
        node.readiness.start_checks()
        background = [node.tokens.load()]
        if config.agent_port is not None:
            background.append(
                serve_agent(
                    config.agent_host,
                    config.agent_port,
                    node.readiness.reply_to_agent,
                    runtime.notices,
                    lambda: runtime.hardware.reporting,
                )
            )
        self._tasks = [
            asyncio.create_task(job, context=contextvars.Context()) for job in background
        ]

    async def finish(self, timeout: float) -> None:
        """Flush and close our own streams. Runs once, however often it is asked for."""
        if self._finishing is None:
            self._finishing = asyncio.create_task(self._finish(timeout))
        await asyncio.shield(self._finishing)

    async def close(self) -> None:
        await self.finish(self.runtime.config.export.export_timeout)
        if self._shutdown is not None:
            self._shutdown.cancel_forced_exit()
        if self.node is not None and self.node.parts.peer_server is not None:
            await asyncio.to_thread(self.node.parts.peer_server.stop)
        await asyncio.to_thread(self._pulse._close_runtime, self.runtime, SUBSCRIBER_FLUSH_S)

    async def _open(self, scope: Scope, lifespan_receive: Receive | None) -> StartedNode:
        runtime, config, guard = self.runtime, self.runtime.config, self.runtime.errors.guard
        runtime.start()
        supervisor_pid = None
        with guard("start_up"):
            self._server = await self._attach_engine(scope.get("app", self._app))
        with guard("start_up"):
            self._server = self._server or find_uvicorn()
            supervisor_pid = self._server and self._server.supervisor_pid
            supervisor_pid = supervisor_pid or find_supervisor(lifespan_receive)
        parts = runtime.node_parts or await asyncio.to_thread(
            runtime.build_node, supervisor_pid, self._ordinal
        )
        if parts.peer_server is not None:
            parts.peer_server.start_loop_heartbeat()
        with guard("start_up"):
            self._handle_sigterm(parts)
        with guard("start_up"):
            runtime.watch_hardware()
        with guard("start_up"):
            await asyncio.to_thread(runtime.open_exporters, parts)
            tracing = runtime.exporters.tracing
            if self._shares_provider and tracing is not None and tracing.is_ours:
                share_provider(tracing.provider)
        callers = None
        if config.tenant_from is not None or config.tenants:
            with guard("start_up"):
                callers = await asyncio.to_thread(open_callers, config, runtime.notices)
        services = RequestServices(
            config,
            runtime.clock,
            runtime.errors,
            runtime.requests,
            runtime.failures,
            runtime.handles,
            parts.node,
            runtime.exporters.tracing,
            UploadBudget(config.max_queued_bytes),
            callers,
            bool(callers or config.gateway or parts.node.policies.has_targets),
            BodyFields(
                callers.body_field if callers else (), for_admission=parts.node.gate.has_limit
            ),
            runtime.loop_watch,
        )
        app_health = None
        if (path := config.app_health_path) is not None:
            app_health = AppHealth(self._app, scope, path, runtime.engine.is_warming_up)
        readiness = Readiness(
            parts.node, runtime.notices, app_health, config.app_health_timeout, self._pulse._checks
        )
        queries = RequestQueries(parts.api, runtime.saved_requests, runtime.identity)
        routes = RequestRoutes(parts.api, queries, runtime.pacer, runtime.bus.now)
        tokens = Tokens(config, runtime.notices)
        admin = Admin(config, parts.api, routes, parts.node, runtime.identity.id, tokens)
        # An engine that has an adapter has many routes that are not inference, and we know them.
        hints = RouteHints(runtime.notices, enabled=not self._has_adapter)
        self.node = node = StartedNode(parts, services, readiness, admin, tokens, hints)
        self.bind_to_loop(node)
        self._incident_scan = asyncio.create_task(asyncio.to_thread(runtime.load_incidents))
        runtime.ticker.each_tick(lambda now: self._tick(node))
        runtime.availability.set("starting", False)
        return node

    async def _attach_engine(self, app: Any) -> Server | None:
        """Returns the engine's own server, if it has one."""
        runtime = self.runtime
        # Not `pulse.engine`: a hook that fires after the end must not start a new runtime.
        engine = Engine(lambda: runtime.engine_parts)
        if (adapter := await attach_adapter(app, engine, runtime.notices)) is None:
            return None
        self._has_adapter = True
        runtime.ticker.each_tick(lambda now: adapter.poll())
        return adapter.server()

    def _handle_sigterm(self, parts: NodeParts) -> None:
        config = self.runtime.config
        if config.handle_signals == "off":
            return
        if self._server is not None:
            self._shutdown = Shutdown(
                config, parts.node.drain, self._server, parts.worker_shutdown, self.finish
            )
        else:
            message = (
                "SIGTERM will not drain: the server is not uvicorn on the main thread, or the "
                "app has its own handler. Call POST /pulse/drain?wait=true before stopping it."
            )
            # Usual under a test client, but in front of an engine it will cut streams.
            level = logging.WARNING if self._has_adapter else logging.INFO
            self.runtime.notices.fallback("signals", message, "node", level)

    async def _finish(self, timeout: float) -> None:
        node = self.node
        with self.runtime.errors.guard("shutdown"):
            if node is not None and node.parts.worker_shutdown is not None:
                node.parts.worker_shutdown.stop_without_signal()
            self.runtime.stop_serving()
            await asyncio.to_thread(self.runtime.flush, max(timeout, 0))
            if node is not None:
                await node.admin.streams.finish()
        if node is not None:
            node.admin.streams.close_all()
            node.readiness.stop()
        for task in self._tasks:
            task.cancel()

    def _tick(self, node: StartedNode) -> None:
        parts, streams = node.parts, node.admin.streams
        # Ctrl-C or an engine's death: the server now waits for our streams to end.
        if self._server is not None and is_exiting(self._server) and not streams.closing:
            if parts.worker_shutdown is not None:
                parts.worker_shutdown.stop_without_signal()
            if not parts.node.drain.retiring:
                parts.node.drain.begin(final=True)
            streams.close_all()
        loop = self.runtime.loop
        if loop is not None and loop.is_running() and node.readiness.has_new_checks:
            loop.call_soon_threadsafe(node.readiness.start_checks)
