"""The health routes, and the checks that run in the background for them."""

import asyncio
from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Scope

from inferpulse.asgi.app_health import AppHealth
from inferpulse.asgi.responses import json_response
from inferpulse.events.notices import Notices
from inferpulse.node.availability import Availability
from inferpulse.node.checks import Check, CheckRunner

APP_CHECK = "app:health"
FIRST_RESULT_WAIT_S = 0.5


class Readiness:
    def __init__(
        self,
        availability: Availability,
        notices: Notices,
        app_health: AppHealth | None,
        user_checks: Mapping[str, Check],
    ) -> None:
        """`user_checks` may gain entries later."""
        self._availability = availability
        self._notices = notices
        self._app_health = app_health
        self._user_checks = user_checks
        self._runners: dict[str, CheckRunner] = {}
        self._stopped = False

    @property
    def has_new_checks(self) -> bool:
        return bool(self._user_checks.keys() - self._runners)

    def mark_starting_until_checked(self) -> None:
        """The node is `starting` until each check has answered once."""
        for check in self._all_checks():
            self._availability.set("starting", True, check.name)

    def start_checks(self) -> None:
        """On this loop, those that do not run yet, or whose loop has ended."""
        for check in () if self._stopped else self._all_checks():
            runner = self._runners.get(check.name)
            if runner is None or not runner.task.get_loop().is_running():
                self._runners[check.name] = CheckRunner(check, self._availability, self._notices)

    def stop(self) -> None:
        self._stopped = True
        for runner in self._runners.values():
            runner.task.cancel()

    async def respond(self, scope: Scope, *, liveness: bool) -> Response:
        if self._app_health is not None:
            self._app_health.learn_host(scope)
        if not liveness:
            self.start_checks()
            await self.wait_for_first_results()
        health = self._availability.health
        passes = health.live if liveness else health.ready
        body = {"status": health.status, "reasons": health.reasons}
        return json_response(body, 200 if passes else 503)

    async def wait_for_first_results(self) -> None:
        """A check that has only just started gets a moment, or every first probe would fail."""
        loop = asyncio.get_running_loop()
        for runner in list(self._runners.values()):
            if not runner.answered.is_set() and runner.task.get_loop() is loop:
                await runner.wait_for_first_result(FIRST_RESULT_WAIT_S)

    def _all_checks(self) -> list[Check]:
        app = [Check(APP_CHECK, self._app_health.check)] if self._app_health else []
        return [*app, *self._user_checks.values()]
