"""What SIGTERM does: drain, flush, and only then tell the server to stop."""

import asyncio
import contextvars
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

from inferpulse.common.streams import write_or_drop
from inferpulse.config import Config
from inferpulse.engines import Server
from inferpulse.parsing.values import MAX_DURATION_S
from inferpulse.server.http.servers import (
    drop_closing_connections,
    is_exiting,
    limit_wait_for_requests,
)
from inferpulse.server.node.drain import Drain
from inferpulse.server.workers.shutdown import WorkerShutdown

# Kept back from the flush, for the server's own shutdown.
SERVER_EXIT_S = 2.0


class Shutdown:
    def __init__(
        self,
        config: Config,
        drain: Drain,
        server: Server,
        worker: WorkerShutdown | None,
        finish: Callable[[float], Awaitable[None]],
    ) -> None:
        """`finish` flushes and closes our own streams, within the seconds that it is given."""
        self._config = config
        wanted = max(config.exit_budget, server.shutdown_timeout + SERVER_EXIT_S)
        self._budget = min(wanted, MAX_DURATION_S)
        self._drain = drain
        self._server = server
        self._worker = worker
        self._finish = finish
        self._loop = asyncio.get_running_loop()
        self._stopping: asyncio.Task[None] | None = None
        self._exit_by = 0.0
        # Unlike a lock, this queue is safe to use inside a signal handler.
        self._signals: queue.SimpleQueue[bool] = queue.SimpleQueue()
        threading.Thread(target=self._watch, name="inferpulse-exit", daemon=True).start()
        server.take_sigterm(self._on_signal)

    def cancel_forced_exit(self) -> None:
        """The server ended with no SIGTERM, so there is no exit to enforce."""
        self._signals.put(False)

    def _on_signal(self) -> None:
        self._exit_by = self._exit_by or time.monotonic() + self._budget
        self._signals.put(True)
        if self._worker is not None:
            self._worker.note_signal()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._begin, context=contextvars.Context())

    def _begin(self) -> None:
        drain, is_alone = self._drain, self._worker is None
        if self._stopping is None:
            if is_alone:
                drain.begin(self._config.drain_timeout, final=True)
            self._stopping = self._loop.create_task(self._run())
        elif is_alone:  # a worker can get the signal from both systemd and its parent
            drain.cut_now()

    async def _run(self) -> None:
        try:
            if self._worker is None:
                await self._drain.wait()
            elif not await self._worker.drain_or_retire(self._config.drain_timeout):
                return
            if self._drain.remaining_work():
                limit_wait_for_requests(self._server)
            await self._finish(self._exit_by - time.monotonic() - SERVER_EXIT_S)
        finally:
            self._server.stop()
            last_moment = self._exit_by - time.monotonic() - SERVER_EXIT_S
            self._loop.call_later(max(last_moment, 0.25), drop_closing_connections, self._server)

    def _watch(self) -> None:
        """On a thread of its own, since a hung engine may be blocking the event loop."""
        if not self._signals.get():
            return
        time.sleep(max(self._exit_by - time.monotonic(), 0))
        force_exit(f"still running {self._budget:g} s after SIGTERM")


class StartupDeadline:
    """Uvicorn notes a signal while the app starts, but acts on it only once the app has started."""

    def __init__(self, config: Config, server: Server) -> None:
        self._budget = config.exit_budget
        self._server = server
        self._exit_by = math.inf

    def check(self) -> None:
        """Call it often, until the app has started."""
        if is_exiting(self._server):
            self._exit_by = min(self._exit_by, time.monotonic() + self._budget)
        if time.monotonic() >= self._exit_by:
            force_exit(f"the app was still starting {self._budget:g} s after it was told to stop")


def force_exit(why: str) -> NoReturn:
    # Not through logging, whose lock a stuck thread may hold.
    write_or_drop(sys.__stderr__, f"inferpulse: {why}; exiting now\n")
    os._exit(1)
