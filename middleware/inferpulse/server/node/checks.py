"""Readiness checks, run in the background so that `/health` only reads their last result."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

from inferpulse.common.notices import Notices
from inferpulse.parsing.values import MAX_DURATION_S
from inferpulse.server.node.availability import Availability

# Under Kubernetes' default of a second for a probe.
FRESH_RESULT_WAIT_S = 0.5


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    function: Callable[[], object]
    interval: float = 1.0
    timeout: float = 5.0


class CheckRunner:
    """Runs one check, on one event loop, until its task is cancelled."""

    def __init__(self, check: Check, availability: Availability, notices: Notices) -> None:
        self.check = check
        self.answered = asyncio.Event()
        self._availability = availability
        self._notices = notices
        self._started_at = self._ended_at = asyncio.get_running_loop().time()
        self._call: Future[object] | None = None
        # A fresh context: the task must not inherit the request that happened to start it.
        self.task = asyncio.create_task(self._repeat(), context=contextvars.Context())

    async def wait_for_result(self) -> None:
        """For a run that a probe should not miss, until it is `FRESH_RESULT_WAIT_S` old."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._started_at + FRESH_RESULT_WAIT_S):
                await self.answered.wait()

    async def _repeat(self) -> None:
        name = self.check.name
        while True:
            problem = await self._run_once()
            if problem is None:
                self._notices.clear(f"check:{name}", "node")
            else:
                self._notices.warn(f"check:{name}", f"readiness check {name!r} {problem}", "node")
            self._availability.update({"check_failed": bool(problem), "starting": False}, name)
            self._ended_at = asyncio.get_running_loop().time()
            self.answered.set()
            await self._wait_until_due(failing=problem is not None)

    async def _wait_until_due(self, *, failing: bool) -> None:
        await asyncio.sleep(self.check.interval)

    async def _run_once(self) -> str | None:
        """Returns what is wrong, if anything."""
        # In a task of its own, so that nothing that the check raises or cancels can end ours.
        run = asyncio.create_task(self._evaluate())
        try:
            await asyncio.wait([run], timeout=min(self.check.timeout, MAX_DURATION_S))
            if not run.done():
                return self._describe_timeout()
            return "raised CancelledError" if run.cancelled() else run.result()
        finally:
            run.cancel()

    def _describe_timeout(self) -> str | None:
        return f"gave no answer in {self.check.timeout:g} s"

    async def _evaluate(self) -> str | None:
        try:
            result = await self._call_function()
            if inspect.isawaitable(result):
                result = await result
            return None if result is None or result else "failed"
        except (asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:  # a `sys.exit()` in a check must not stop the server
            return f"raised {type(error).__name__}"

    async def _call_function(self) -> object:
        if inspect.iscoroutinefunction(self.check.function):
            return self.check.function()
        # A daemon thread cannot hold up exit, and a hung call is waited on again, not repeated.
        if self._call is None or self._call.done():
            self._call = Future()
            self._call.set_running_or_notify_cancel()
            name = "inferpulse-check"
            threading.Thread(target=self._block, args=[self._call], name=name, daemon=True).start()
        return await asyncio.wrap_future(self._call)

    def _block(self, call: Future[object]) -> None:
        with suppress(RuntimeError):  # the loop that waited for it has closed
            try:
                result = self.check.function()
            except BaseException as error:
                call.set_exception(error)
            else:
                call.set_result(result)
