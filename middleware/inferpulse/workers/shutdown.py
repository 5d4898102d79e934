"""Whether a worker that stops takes the node with it.

All workers share one listener. So if the node goes on, as in a reload, a worker that refused
requests or failed probes on its way out would be an outage. It retires instead: the server closes
its copy of the listener, and waits for its requests.
"""

import asyncio
import time
from collections.abc import Callable

from inferpulse.node.drain import Drain
from inferpulse.workers.processes import young_children
from inferpulse.workers.row import Leaving
from inferpulse.workers.table import WorkerTable

# A supervisor that stops signals all its workers within this time.
SIGNALS_APART_S = 0.25
# For a worker whose loop is blocked to show whether it was signalled.
UNDECIDED_S = 1.0
# gunicorn starts the new workers of a reload just before it signals the old ones.
SUCCESSOR_AGE_S = 2.0
POLL_S = 0.02


class WorkerShutdown:
    def __init__(
        self, table: WorkerTable, drain: Drain, supervisor: int, wake_all: Callable[[], None]
    ) -> None:
        self._table = table
        self._drain = drain
        self._supervisor = supervisor
        self._wake_all = wake_all
        self._joined_at = time.monotonic()

    def note_signal(self) -> None:
        """Safe in a signal handler, and needed there: it must come before the next heartbeat."""
        if self._table.own.leaving == Leaving.NO:
            self._table.own.leaving = Leaving.SIGNALLED

    def leave_unsignalled(self) -> None:
        """As after a worker's last allowed request."""
        if not self._drain.stopping:
            self._announce_retiring()
            if not self._all_are_leaving():
                self._drain.retire(None)

    async def drain_or_retire(self, timeout: float) -> bool:
        """After SIGTERM. Returns true once the node has drained, or false if it goes on."""
        signalled_at = time.monotonic()

        def another_stays() -> bool:
            since = signalled_at + SIGNALS_APART_S
            return any(s.loop_ran_at > since and not s.leaving for s in self._table.others())

        goes_on = await self._successors_are_starting()
        while not (goes_on or self._all_are_leaving()):
            if time.monotonic() > signalled_at + UNDECIDED_S:
                break
            await asyncio.sleep(POLL_S)
            goes_on = another_stays()
        if not goes_on:
            self._drain.begin(timeout, final=True)
            drained = asyncio.create_task(self._drain.wait())
            while not (drained.done() or another_stays()):
                await asyncio.wait([drained], timeout=POLL_S)
            if not drained.cancel():
                return True
        self._announce_retiring()
        self._drain.retire(timeout)
        return False

    async def _successors_are_starting(self) -> bool:
        def not_joined() -> set[int]:
            joined = {row.pid for row in self._table.taken().values()}
            # What started before we joined is a sibling, or a helper of the supervisor's.
            age = min(SUCCESSOR_AGE_S, time.monotonic() - self._joined_at)
            return young_children(self._supervisor, age) - joined

        if not await asyncio.to_thread(not_joined):
            return False
        # A replacement for a worker that died looks the same, until this signal ends it.
        await asyncio.sleep(SIGNALS_APART_S)
        return bool(await asyncio.to_thread(not_joined))

    def _all_are_leaving(self) -> bool:
        return all(row.leaving for row in self._table.others())

    def _announce_retiring(self) -> None:
        self._table.own.leaving = Leaving.RETIRING
        self._wake_all()
