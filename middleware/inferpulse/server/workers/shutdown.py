"""Whether a worker that stops takes the node with it.

All workers share one listener. So if the node goes on, as in a reload, a worker that refused
requests or failed probes on its way out would be an outage. It retires instead: the server closes
its copy of the listener, and waits for its requests.
"""

import asyncio
import time
from collections.abc import Callable

from inferpulse.common.processes import recent_children
from inferpulse.server.node.drain import Drain
from inferpulse.server.workers.row import ShutdownState
from inferpulse.server.workers.table import WorkerTable

# A supervisor that stops signals all its workers within this time.
SIGNAL_SPREAD_S = 0.25
# For a worker whose loop is blocked to show whether it was signalled.
DECISION_TIMEOUT_S = 1.0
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
        if self._table.own.shutdown_state == ShutdownState.RUNNING:
            self._table.own.shutdown_state = ShutdownState.SIGNALLED

    def stop_without_signal(self) -> None:
        """The worker is stopping with no SIGTERM, as when it reaches its request limit."""
        if not self._drain.stopping:
            self._announce_retiring()
            if not self._all_are_stopping():
                self._drain.retire(None)

    async def drain_or_retire(self, timeout: float) -> bool:
        """After SIGTERM. Returns true once the node has drained, or false if it goes on."""
        signalled_at = time.monotonic()

        def peer_keeps_serving() -> bool:
            since = signalled_at + SIGNAL_SPREAD_S
            return any(s.loop_ran_at > since and not s.shutdown_state for s in self._table.others())

        node_continues = await self._successors_are_starting()
        while not (node_continues or self._all_are_stopping()):
            if time.monotonic() > signalled_at + DECISION_TIMEOUT_S:
                break
            await asyncio.sleep(POLL_S)
            node_continues = peer_keeps_serving()
        if not node_continues:
            self._drain.begin(timeout, final=True)
            drained = asyncio.create_task(self._drain.wait())
            while not (drained.done() or peer_keeps_serving()):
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
            return recent_children(self._supervisor, age) - joined

        if not await asyncio.to_thread(not_joined):
            return False
        # A replacement for a worker that died looks the same, until this signal ends it.
        await asyncio.sleep(SIGNAL_SPREAD_S)
        return bool(await asyncio.to_thread(not_joined))

    def _all_are_stopping(self) -> bool:
        return all(row.shutdown_state for row in self._table.others())

    def _announce_retiring(self) -> None:
        self._table.own.shutdown_state = ShutdownState.RETIRING
        self._wake_all()
