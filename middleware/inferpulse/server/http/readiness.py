"""The health routes, and the checks that run in the background for them."""

import asyncio
from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Scope

from inferpulse.common.clock import call_on, on_event_loop
from inferpulse.common.notices import Notices
from inferpulse.common.responses import json_response
from inferpulse.server.http.app_health import AppHealth
from inferpulse.server.node.checks import Check, CheckRunner
from inferpulse.server.node.controller import Node
from inferpulse.server.node.load_reports import haproxy_reply
from inferpulse.server.node.on_demand_check import OnDemandRunner

APP_CHECK = "app:health"


class Readiness:
    def __init__(
        self,
        node: Node,
        notices: Notices,
        app_health: AppHealth | None,
        app_health_timeout: float,
        user_checks: Mapping[str, Check],
    ) -> None:
        """`user_checks` may gain entries later."""
        self._node = node
        self._notices = notices
        self._app_health = app_health
        self._app_check: Check | None = None
        if app_health is not None:
            self._app_check = Check(APP_CHECK, app_health.check, timeout=app_health_timeout)
        self._user_checks = user_checks
        self._runners: dict[str, CheckRunner] = {}
        self._stopped = False
        node.on_probe(self._ask_app)
        # The node is `starting` until each check has answered once.
        for check in self._all_checks():
            node.availability.set("starting", True, check.name)

    @property
    def has_new_checks(self) -> bool:
        return bool(self._user_checks.keys() - self._runners)

    def start_checks(self) -> None:
        """On this loop, those that do not run yet, or whose loop has ended."""
        for check in () if self._stopped else self._all_checks():
            runner = self._runners.get(check.name)
            if runner is None or not runner.task.get_loop().is_running():
                self._runners[check.name] = (
                    OnDemandRunner(check, self._node, self._notices)
                    if check is self._app_check
                    else CheckRunner(check, self._node.availability, self._notices)
                )

    def stop(self) -> None:
        self._stopped = True
        for runner in self._runners.values():
            runner.task.cancel()

    async def respond(self, scope: Scope, *, liveness: bool) -> Response:
        if self._app_health is not None:
            self._app_health.learn_host(scope)
        self._node.note_probe()
        if not liveness:
            self.start_checks()
            await self.wait_for_results()
        health = self._node.health
        passes = health.live if liveness else health.ready
        body = {"status": health.status, "reasons": health.reasons}
        return json_response(body, 200 if passes else 503)

    async def respond_to_ping(self, scope: Scope) -> Response | None:
        """SageMaker's probe. `None` leaves it to the app, which is how a ready node answers."""
        response = await self.respond(scope, liveness=False)
        return None if response.status_code == 200 else response

    def reply_to_agent(self) -> bytes:
        self._node.note_probe()
        return haproxy_reply(self._node.health, self._node.capacity())

    async def wait_for_results(self) -> None:
        """A check that has only just started gets a moment, or every first probe would fail."""
        loop = asyncio.get_running_loop()
        for runner in list(self._runners.values()):
            if not runner.answered.is_set() and runner.task.get_loop() is loop:
                await runner.wait_for_result()

    def _ask_app(self) -> None:
        if isinstance(runner := self._runners.get(APP_CHECK), OnDemandRunner):
            loop = runner.task.get_loop()
            if on_event_loop() and asyncio.get_running_loop() is loop:
                runner.ask()
            else:
                call_on(loop, runner.ask)

    def _all_checks(self) -> list[Check]:
        return [*filter(None, [self._app_check]), *self._user_checks.values()]
