"""The middleware's lifecycle in one process: start-up, background tasks and the end."""

import asyncio
import contextvars
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from starlette.types import ASGIApp, Receive, Scope

from inferpulse.common.clock import Timer
from inferpulse.engines import Adapter, Engine, Server
from inferpulse.engines.discovery import attach_adapter
from inferpulse.pulse import Pulse
from inferpulse.server.admission.callers import Callers
from inferpulse.server.http.admin import Admin
from inferpulse.server.http.app_health import AppHealth
from inferpulse.server.http.forwarding import Forwarder
from inferpulse.server.http.readiness import Readiness
from inferpulse.server.http.request_services import RequestServices
from inferpulse.server.http.server_spans import share_provider
from inferpulse.server.http.servers import find_supervisor, find_uvicorn, is_exiting
from inferpulse.server.http.shutdown import Shutdown, StartupDeadline
from inferpulse.server.http.tenant_source import POLL_S, TenantSource
from inferpulse.server.http.tokens import Tokens
from inferpulse.server.http.untracked import RouteHints
from inferpulse.server.http.upload_budget import UploadBudget
from inferpulse.server.node.agent import serve_agent
from inferpulse.server.wire.request_body import BodyFields

SUBSCRIBER_FLUSH_S = 0.5


class StartedNode(NamedTuple):
    """What exists once the app has started."""

    forwarder: Forwarder
    services: RequestServices
    readiness: Readiness
    admin: Admin
    tokens: Tokens
    route_hints: RouteHints


class Lifecycle:
    def __init__(
        self,
        pulse: Pulse,
        app: ASGIApp,
        ordinal: int,
        *,
        shares_provider: bool,
        prefers_process: bool,
        make_adapter: Callable[[Engine], Adapter] | None,
    ) -> None:
        """With `shares_provider` we make the server span, so the app's own should nest under it."""
        self.runtime = pulse._get_runtime()
        self.node: StartedNode | None = None
        self._pulse = pulse
        self._app = app
        self._ordinal = ordinal
        self._shares_provider = shares_provider
        self._opening: asyncio.Task[StartedNode] | None = None
        self._prefers_process = prefers_process
        self._make_adapter = make_adapter
        self._tasks: list[asyncio.Task[None]] = []
        self._has_adapter = False
        # The timer refers to the source only weakly.
        self._tenants: TenantSource | None = None
        self._tenants_timer: Timer | None = None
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
                    runtime.node.peers.is_first,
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
        await asyncio.to_thread(self._pulse._close_runtime, self.runtime, SUBSCRIBER_FLUSH_S)
        if self.runtime.peer_sync is not None:
            await asyncio.to_thread(self.runtime.peer_sync.stop)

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
        if supervisor_pid is not None and runtime.peer_sync is None:
            with guard("start_up"):
                await asyncio.to_thread(runtime.join_workers, supervisor_pid, self._ordinal)
        if runtime.peer_sync is not None:
            runtime.peer_sync.start_loop_heartbeat()
        with guard("start_up"):
            self._handle_sigterm()
        with guard("start_up"):
            prefers_process = self._prefers_process or self._has_adapter
            await asyncio.to_thread(runtime.open_node, prefers_process=prefers_process)
            tracing = runtime.tracing
            if self._shares_provider and tracing is not None and tracing.is_ours:
                share_provider(tracing.provider)
        callers = None
        if config.tenant_from is not None or config.tenants or config.tenants_file:
            with guard("start_up"):
                callers = await asyncio.to_thread(self._open_tenants)
        # The file may bring limits and targets later, and a decode node reads `kv_transfer_params`.
        may_need_policy = bool(config.tenants_file or runtime.engine.release_prefill)
        services = RequestServices(
            config,
            runtime.clock,
            runtime.errors,
            runtime.requests,
            runtime.link,
            runtime.failures,
            runtime.handles,
            runtime.node,
            runtime.node_id,
            runtime.tracing,
            UploadBudget(config.max_queued_bytes),
            callers,
            bool(callers or config.gateway or runtime.node.policies.has_targets or may_need_policy),
            BodyFields(
                callers.body_field if callers else (),
                for_admission=runtime.node.gate.has_limit or may_need_policy,
                marks=config.admission == "adaptive",
            ),
            runtime.loop_watch,
        )
        app_health = None
        if (path := config.app_health_path) is not None:
            app_health = AppHealth(self._app, scope, path, runtime.engine.is_warming_up)
        readiness = Readiness(
            runtime.node,
            runtime.notices,
            app_health,
            config.app_health_timeout,
            self._pulse._checks,
        )
        forwarder, tokens = Forwarder(runtime.link), Tokens(config, runtime.notices)
        admin = Admin(runtime, forwarder, tokens)
        # An engine that has an adapter has many routes that are not inference, and we know them.
        hints = RouteHints(runtime.notices, enabled=not self._has_adapter)
        self.node = node = StartedNode(forwarder, services, readiness, admin, tokens, hints)
        self.bind_to_loop(node)
        runtime.ticker.each_tick(lambda now: self._tick(node))
        runtime.availability.set("starting", False)
        return node

    def _open_tenants(self) -> Callers | None:
        """Blocks. The file has a thread of its own, since a volume can hang."""
        runtime = self.runtime
        self._tenants = source = TenantSource(runtime.config, runtime.notices, runtime.set_tenants)
        if runtime.config.tenants_file is not None:
            self._tenants_timer = runtime.clock.repeat(POLL_S, source.poll)
        return source.callers

    async def _attach_engine(self, app: Any) -> Server | None:
        """Returns the engine's own server, if it has one."""
        runtime = self.runtime
        # Not `pulse.engine`: a hook that fires after the end must not start a new runtime.
        engine = Engine(lambda: runtime)
        adapter = await attach_adapter(app, engine, runtime.notices, self._make_adapter)
        if runtime.config.admin_port is not None and runtime.engine.facts.front_end != "unseen":
            message = "admin_port is not used, since this server has our routes on its own port"
            runtime.notices.warn("admin_port", message, "node")
        if adapter is None:
            return None
        self._has_adapter = True
        runtime.ticker.each_tick(lambda now: adapter.poll())
        return adapter.server()

    def _handle_sigterm(self) -> None:
        runtime, config = self.runtime, self.runtime.config
        if config.handle_signals == "off":
            return
        if self._server is not None:
            self._shutdown = Shutdown(
                config, runtime.node.drain, self._server, runtime.worker_shutdown, self.finish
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
        runtime, node = self.runtime, self.node
        with runtime.errors.guard("shutdown"):
            if runtime.worker_shutdown is not None:
                runtime.worker_shutdown.stop_without_signal()
            runtime.stop_serving()
            await asyncio.to_thread(runtime.flush, max(timeout, 0))
        if node is not None:
            node.forwarder.end_streams()
            node.readiness.stop()
        if self._tenants_timer is not None:
            self._tenants_timer.cancel()
        for task in self._tasks:
            task.cancel()

    def _tick(self, node: StartedNode) -> None:
        runtime, forwarder = self.runtime, node.forwarder
        # Ctrl-C or an engine's death: the server now waits for our streams to end.
        if self._server is not None and is_exiting(self._server) and not forwarder.is_closing:
            if runtime.worker_shutdown is not None:
                runtime.worker_shutdown.stop_without_signal()
            if not runtime.node.drain.retiring:
                runtime.node.drain.begin(final=True)
            forwarder.end_streams()
        loop = self.runtime.loop
        if loop is not None and loop.is_running() and node.readiness.has_new_checks:
            loop.call_soon_threadsafe(node.readiness.start_checks)
