"""vLLM's HTTP server: a uvicorn whose signals vLLM handles itself."""

import asyncio
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from inferpulse.engines import Server
from inferpulse.engines.vllm.transport import call_every_core

# What an engine gets once the drain is over, unless the user gave it longer and it is not hung.
ENGINE_EXIT_S = 1
# An engine that does not answer in this time is hung. It answers between two steps.
ANSWER_TIMEOUT_S = 2.0
# Set by `inferpulse serve` when `--shutdown-timeout` is its own value, and not the user's.
OWN_TIMEOUT_VARIABLE = "_INFERPULSE_OWN_SHUTDOWN_TIMEOUT"
# It runs a plain uvicorn, where later releases have a subclass.
_OLDER_LAUNCHER = "vllm.entrypoints.launcher"


def is_shared(llm: Any) -> bool:
    """Whether this is one of several API servers."""
    return bool(getattr(getattr(llm, "engine_core", None), "client_count", 1) > 1)


def find_server(app_state: Any, llm: Any) -> Server | None:
    """`None` if an app embeds the engine under its own server."""
    uvicorn = getattr(app_state, "server", None)
    package = type(uvicorn).__module__.partition(".")[0]
    is_vllms = package == "vllm" or (package == "uvicorn" and _OLDER_LAUNCHER in sys.modules)
    if not is_vllms or threading.current_thread() is not threading.main_thread():
        return None
    stopper = _Stopper(llm)
    supervisor_pid = os.getppid() if is_shared(llm) else None
    return Server(uvicorn, stopper.take_sigterm, stopper.stop, supervisor_pid, stopper.timeout)


class _Stopper:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._config: Any = getattr(llm, "vllm_config", None)
        # With several API servers, their parent stops the engine.
        honoured = OWN_TIMEOUT_VARIABLE not in os.environ and not is_shared(llm)
        self.timeout: float = getattr(self._config, "shutdown_timeout", 0) if honoured else 0
        self._deadline = math.inf
        self._task: asyncio.Task[None] | None = None

    def take_sigterm(self, handler: Callable[[], None]) -> None:
        def on_signal() -> None:
            self._deadline = min(self._deadline, time.monotonic() + self.timeout)
            handler()

        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, on_signal)

    def stop(self) -> None:
        if self._seconds_left() > ENGINE_EXIT_S:
            self._task = asyncio.create_task(self._stop_patiently())
        else:
            self._stop_within(ENGINE_EXIT_S)

    def _seconds_left(self) -> int:
        return math.ceil(min(self._deadline - time.monotonic(), self.timeout))

    async def _stop_patiently(self) -> None:
        seconds = ENGINE_EXIT_S
        with suppress(Exception):
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                await call_every_core(self._llm.engine_core, "is_scheduler_paused")
            seconds = max(self._seconds_left(), ENGINE_EXIT_S)
        self._stop_within(seconds)

    def _stop_within(self, seconds: int) -> None:
        if getattr(self._config, "shutdown_timeout", 0) > seconds:
            self._config.shutdown_timeout = seconds
        # vLLM binds both signals to one function on the loop, so SIGINT still reaches it.
        signal.raise_signal(signal.SIGINT)
