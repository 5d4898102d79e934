"""What SIGTERM does: drain, flush, and only then tell the server to stop."""

import asyncio
import contextvars
import os
import queue
import select
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from inferpulse.asgi.servers import drop_closing_connections
from inferpulse.config import Config
from inferpulse.engines import Server
from inferpulse.node.drain import Drain
from inferpulse.workers.shutdown import WorkerShutdown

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
        self._exit_by = self._exit_by or time.monotonic() + self._config.exit_budget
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
        budget = self._config.exit_budget
        message = f"inferpulse: still running {budget:g} s after SIGTERM; exiting now\n"
        # Not through logging, whose lock the stuck thread may hold, and never waiting for a pipe.
        with suppress(OSError):
            if select.select([], [2], [], 0)[1]:
                os.write(2, message.encode())
        os._exit(1)
