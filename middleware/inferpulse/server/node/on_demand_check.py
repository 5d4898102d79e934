"""Runs the check of the app's own health route, which may cost the app a model call."""

import asyncio
from contextlib import suppress

from inferpulse.common.notices import Notices
from inferpulse.server.node.checks import FRESH_RESULT_WAIT_S, Check, CheckRunner
from inferpulse.server.node.controller import Node

# A progress report can be a tick late, so a very short timeout looks back this far.
MIN_PROGRESS_WINDOW_S = 1.0


class OnDemandRunner(CheckRunner):
    """Once the check has passed, it runs again only when our own health is asked for."""

    def __init__(self, check: Check, node: Node, notices: Notices) -> None:
        super().__init__(check, node.availability, notices)
        self._node = node
        self._asked = asyncio.Event()
        self._has_passed = self._was_slow = False

    def ask(self) -> None:
        """Start a run, unless one is under way or the last is newer than the interval."""
        now = asyncio.get_running_loop().time()
        if (
            self._has_passed
            and self.answered.is_set()
            and now - self._ended_at >= self.check.interval
        ):
            self._asked.set()
            if not self._was_slow:  # then the caller waits for it, as for the first result
                self._started_at = now
                self.answered.clear()

    async def _run_once(self) -> str | None:
        loop = asyncio.get_running_loop()
        began = loop.time()
        problem = await super()._run_once()
        self._was_slow = loop.time() - began > FRESH_RESULT_WAIT_S
        return problem

    def _describe_timeout(self) -> str | None:
        window = max(self.check.timeout, MIN_PROGRESS_WINDOW_S)
        return None if self._node.made_progress(window) else super()._describe_timeout()

    async def _wait_until_due(self, *, failing: bool) -> None:
        self._has_passed |= not failing
        if not self._has_passed:  # the app is still starting
            return await super()._wait_until_due(failing=failing)
        self._asked.clear()
        peer_probes = self._node.peer_probes()
        # Probes may all reach another worker, and a failure here would then never clear.
        while not self._asked.is_set() and self._node.peer_probes() == peer_probes:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), self.check.interval if failing else None)
        return None
