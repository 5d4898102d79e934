"""What SIGTERM sets off: drain, flush, and only then tell the server to stop."""

import asyncio
import contextvars
import os
import queue
import select
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from inferpulse.asgi.servers import Server
from inferpulse.runtime import Runtime
from inferpulse.workers.member import Member
from inferpulse.workers.seat import Leaving

# Kept back from the flush, for the server's own shutdown.
SERVER_EXIT_S = 2.0
# A supervisor that stops signals all its workers within this time.
SIGNALS_APART_S = 0.25
POLL_S = 0.02


class Shutdown:
    def __init__(
        self,
        runtime: Runtime,
        server: Server,
        member: Member | None,
        finish: Callable[[float], Awaitable[None]],
    ) -> None:
        """`finish` flushes and closes our own streams, within the seconds that it is given."""
        self._runtime = runtime
        self._server = server
        self._member = member
        self._finish = finish
        self._loop = asyncio.get_running_loop()
        self._sequence: asyncio.Task[None] | None = None
        self._exit_by = 0.0
        # Unlike a lock, this queue is safe to use inside a signal handler.
        self._signals: queue.SimpleQueue[bool] = queue.SimpleQueue()
        threading.Thread(target=self._watch, name="inferpulse-exit", daemon=True).start()
        server.take_sigterm(self._on_signal)

    def stand_down(self) -> None:
        """The server ended with no SIGTERM, so there is no exit to enforce."""
        self._signals.put(False)

    def _on_signal(self) -> None:
        self._exit_by = self._exit_by or time.monotonic() + self._runtime.config.exit_budget
        self._signals.put(True)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._begin, context=contextvars.Context())

    def _begin(self) -> None:
        if self._sequence is None:
            if self._member is None:
                self._begin_drain()
            self._sequence = self._loop.create_task(self._run())
        elif self._member is None:  # a worker can get the signal from both systemd and its parent
            self._runtime.node.drain.hurry()

    def _begin_drain(self) -> None:
        self._runtime.node.drain.begin(self._runtime.config.drain_timeout, final=True)

    async def _run(self) -> None:
        drain = self._runtime.node.drain
        try:
            if self._member is None:
                await drain.wait()
            elif not await self._drain_with_others(self._member):
                # The server closes this worker's listener, and waits for its requests.
                self._member.announce_leaving(Leaving.RETIRING)
                drain.retire(self._runtime.config.drain_timeout)
                return
            await self._finish(self._exit_by - time.monotonic() - SERVER_EXIT_S)
        finally:
            self._server.stop()
            last_moment = self._exit_by - time.monotonic() - SERVER_EXIT_S
            self._loop.call_later(max(last_moment, 0.25), self._server.drop_closing_connections)

    async def _drain_with_others(self, member: Member) -> bool:
        """Returns false once it is clear that the node goes on, as in a reload. Refusing requests
        or failing probes on the listener that all workers share would then be an outage."""
        signalled_at = time.monotonic()
        member.announce_leaving(Leaving.SIGNALLED)
        if await asyncio.to_thread(member.successors_are_starting):
            return False
        decide_by = signalled_at + 4 * SIGNALS_APART_S
        while not member.others_are_leaving() and time.monotonic() < decide_by:
            if member.another_stays(signalled_at + SIGNALS_APART_S):
                return False
            await asyncio.sleep(POLL_S)
        self._begin_drain()
        drained = asyncio.create_task(self._runtime.node.drain.wait())
        while not drained.done():
            if member.another_stays(signalled_at + SIGNALS_APART_S):
                drained.cancel()
                return False
            await asyncio.wait([drained], timeout=POLL_S)
        return True

    def _watch(self) -> None:
        """On a thread of its own, since a hung engine may be blocking the event loop."""
        if not self._signals.get():
            return
        time.sleep(max(self._exit_by - time.monotonic(), 0))
        budget = self._runtime.config.exit_budget
        message = f"inferpulse: still running {budget:g} s after SIGTERM; exiting now\n"
        # Not through logging, whose lock the stuck thread may hold, and never waiting for a pipe.
        with suppress(OSError):
            if select.select([], [2], [], 0)[1]:
                os.write(2, message.encode())
        os._exit(1)
