"""The life of the middleware in one process: start-up, background tasks and the end."""

import asyncio
import contextvars
import logging
import sys
from typing import Any

from starlette.responses import Response
from starlette.types import ASGIApp, Scope

from inferpulse.asgi.admin import Admin
from inferpulse.asgi.app_health import AppHealth
from inferpulse.asgi.responses import json_response
from inferpulse.asgi.server_spans import share_provider
from inferpulse.asgi.servers import Server, find_server
from inferpulse.asgi.shutdown import Shutdown
from inferpulse.events.internal_errors import logger
from inferpulse.node.agent import serve_agent
from inferpulse.node.checks import Check, CheckRunner
from inferpulse.node.load_reports import haproxy_reply
from inferpulse.pulse import Pulse
from inferpulse.workers.node_api import MultiWorkerApi
from inferpulse.workers.peer_server import Member
from inferpulse.workers.supervisor import find_supervisor

APP_CHECK = "app:health"
FIRST_ANSWER_WAIT_S = 0.5
SUBSCRIBER_FLUSH_S = 0.5


class Serving:
    def __init__(self, pulse: Pulse, app: ASGIApp, ordinal: int) -> None:
        # A library that vLLM loads sets the root logger to ERROR, which would hide our warnings.
        if "vllm" in sys.modules and logger.level == logging.NOTSET:
            logger.setLevel(logging.WARNING)
        self.runtime = pulse._get_runtime()
        self.admin = Admin(self.runtime)
        self.is_open = False
        # Set when we make the server span, which the app's own spans should then nest under.
        self.shares_provider = False
        self._opening: asyncio.Task[None] | None = None
        self._pulse = pulse
        self._app = app
        self._ordinal = ordinal
        self._member: Member | None = None
        self._app_health: AppHealth | None = None
        self._checks: dict[str, CheckRunner] = {}
        self._scan: asyncio.Task[None] | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._server: Server | None = None
        self._shutdown: Shutdown | None = None
        self._finishing: asyncio.Task[None] | None = None

    async def open(self, scope: Scope) -> None:
        """The app is ready: its lifespan has started, or it has been sent a request."""
        # A task, so that requests which arrive together all wait for the one start.
        if self._opening is None or self._opening.cancelled():
            self._opening = asyncio.create_task(self._open(scope), context=contextvars.Context())
        await asyncio.shield(self._opening)

    async def _open(self, scope: Scope) -> None:
        runtime, config = self.runtime, self.runtime.config
        runtime.start()
        state = getattr(scope.get("app", self._app), "state", None)
        if config.app_health_path is not None:
            self._app_health = AppHealth(self._app, scope, config.app_health_path)
        for check in self._all_checks():
            runtime.node.availability.set("starting", True, check.name)
        with runtime.errors.guard("start_up"):
            await self._join_workers()
        with runtime.errors.guard("start_up"):
            self._tie_to_server(state)
        with runtime.errors.guard("start_up"):
            await self._attach_engine(state)
        with runtime.errors.guard("start_up"):
            runtime.watch_hardware()
        with runtime.errors.guard("start_up"):
            await asyncio.to_thread(runtime.open_exports)
            traces = runtime.exports.otlp and runtime.exports.otlp.traces
            if self.shares_provider and traces and traces.is_ours:
                share_provider(traces.provider)
        self.adopt_loop()
        self._scan = asyncio.create_task(asyncio.to_thread(runtime.incidents.report_earlier))
        runtime.on_tick.append(self._tick)
        runtime.node.availability.set("starting", False)
        self.is_open = True

    def adopt_loop(self) -> None:
        """Run our tasks on this loop. A test client may bring a new one with each request."""
        runtime, config = self.runtime, self.runtime.config
        if runtime.loop is not None and runtime.loop.is_running() and self._tasks:
            return
        runtime.loop = asyncio.get_running_loop()
        self._checks.clear()
        self._start_checks()
        background = [self.admin.load_token()]
        if config.agent_port is not None:
            node = runtime.node
            background.append(
                serve_agent(
                    config.agent_host,
                    config.agent_port,
                    lambda: haproxy_reply(node.health, node.capacity()),
                    runtime.notices,
                    lambda: runtime.hardware.reporting,
                )
            )
        self._tasks = [
            asyncio.create_task(job, context=contextvars.Context()) for job in background
        ]

    async def health(self, scope: Scope, *, liveness: bool) -> Response:
        if self._app_health is not None:
            self._app_health.learn_host(scope)
        if not liveness:
            self._start_checks()
            await self.first_answers()
        health = self.runtime.node.health
        passes = health.live if liveness else health.ready
        body = {"status": health.status, "reasons": health.reasons}
        return json_response(body, 200 if passes else 503)

    async def first_answers(self) -> None:
        """A check that has only just started gets a moment, or every first probe would fail."""
        loop = asyncio.get_running_loop()
        for runner in list(self._checks.values()):
            if not runner.answered.is_set() and runner.task.get_loop() is loop:
                await runner.wait_for_first_answer(FIRST_ANSWER_WAIT_S)

    async def finish(self, timeout: float) -> None:
        """Flush and close our own streams. Runs once, however often it is asked for."""
        if self._finishing is None:
            self._finishing = asyncio.create_task(self._finish(timeout))
        await asyncio.shield(self._finishing)

    async def close(self) -> None:
        await self.finish(self.runtime.config.export.export_timeout)
        if self._shutdown is not None:
            self._shutdown.stand_down()
        if self._member is not None:
            await asyncio.to_thread(self._member.leave)
        await asyncio.to_thread(self._pulse._retire, self.runtime, SUBSCRIBER_FLUSH_S)

    async def _finish(self, timeout: float) -> None:
        with self.runtime.errors.guard("shutdown"):
            if self._member is not None:
                self._member.departure.leave_unsignalled()
            self.runtime.stop()
            await asyncio.to_thread(self.runtime.flush, max(timeout, 0))
            await self.admin.streams.finish()
        self.admin.streams.close_all()
        for task in (*self._tasks, *(runner.task for runner in self._checks.values())):
            task.cancel()

    def _all_checks(self) -> list[Check]:
        app = [Check(APP_CHECK, self._app_health.check)] if self._app_health else []
        return [*app, *self._pulse._checks.values()]

    def _start_checks(self) -> None:
        runtime = self.runtime
        for check in self._all_checks():
            if check.name not in self._checks and self._finishing is None:
                runner = CheckRunner(check, runtime.node.availability, runtime.notices)
                self._checks[check.name] = runner

    async def _join_workers(self) -> None:
        if (supervisor := find_supervisor()) is None:
            return
        try:
            self._member = await asyncio.to_thread(Member, self.runtime, supervisor, self._ordinal)
        except OSError as error:
            message = f"this worker cannot join the others, and is a node of its own: {error}"
            self.runtime.notices.warn("workers", message, "node")
            return
        self.admin.api = MultiWorkerApi(self.runtime, self._member)
        self._member.show_life()

    def _tie_to_server(self, app_state: Any) -> None:
        self._server = find_server(app_state)
        if self.runtime.config.handle_signals == "off":
            return
        if self._server is not None:
            departure = self._member.departure if self._member else None
            self._shutdown = Shutdown(self.runtime, self._server, departure, self.finish)
        else:
            message = (
                "SIGTERM will not drain: this is not uvicorn or vLLM on the main thread, or the "
                "app has its own handler. Call POST /pulse/drain?wait=true before stopping it."
            )
            self.runtime.notices.fallback("signals", message, "node")

    async def _attach_engine(self, app_state: Any) -> None:
        if "vllm" in sys.modules and getattr(app_state, "engine_client", None) is not None:
            from inferpulse.engines.vllm.api_server import attach

            await attach(self.runtime, app_state)

    def _tick(self, now: float) -> None:
        # Ctrl-C or an engine's death: the server now waits for our streams to end.
        if self._server is not None and self._server.exiting and not self.admin.streams.closing:
            if self._member is not None:
                self._member.departure.leave_unsignalled()
            if not self.runtime.node.drain.retiring:
                self.runtime.node.drain.begin(final=True)
            self.admin.streams.close_all()
        loop = self.runtime.loop
        if loop is not None and loop.is_running() and self._pulse._checks.keys() - self._checks:
            loop.call_soon_threadsafe(self._start_checks)
