"""Keeps this worker in step with the others: their deaths, their conditions and the drain.

It has a thread of its own, so it goes on while an app blocks the server's event loop.
"""

import asyncio
import math
import threading
import time
from contextlib import suppress

import msgspec

from inferpulse.common.internal_errors import InternalErrors
from inferpulse.common.notices import Notices
from inferpulse.server.node.controller import Node
from inferpulse.server.workers.membership import Membership
from inferpulse.server.workers.peers import TablePeers
from inferpulse.server.workers.row import ShutdownState, WorkerDeath

HEARTBEAT_S = 0.25
DEATH_WARNING_S = 60.0
# How long a drain's answer waits for the other workers to follow it.
FOLLOW_TIMEOUT_S = 1.0
_POLL_S = 0.005


class PeerSync:
    def __init__(
        self,
        membership: Membership,
        peers: TablePeers,
        node: Node,
        notices: Notices,
        errors: InternalErrors,
    ) -> None:
        self._membership = membership
        self._table = membership.table
        self._peers = peers
        self._node = node
        self._notices = notices
        self._errors = errors
        # The routes post a drain from the server's loop, and it is followed from our thread.
        self._drain_lock = threading.Lock()
        self._drain_changed_at = 0.0
        self._death_warned_at = -math.inf
        self._work_named: list[str] | None = None
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="inferpulse-workers", daemon=True)

    def start(self) -> None:
        self._follow_table()
        self._thread.start()

    def start_loop_heartbeat(self) -> None:
        """Call it once on the server's loop. The others take that loop's silence for a hang."""
        if self._thread.is_alive():
            self._table.own.loop_ran_at = time.monotonic()
            asyncio.get_running_loop().call_later(HEARTBEAT_S, self.start_loop_heartbeat)

    def stop(self) -> None:
        """Blocks while the row is given up."""
        self._is_stopping = True
        self._membership.wake([self._table.own])
        self._thread.join(FOLLOW_TIMEOUT_S)

    async def share_drain(self) -> None:
        """Makes this worker's drain, or its having resumed, the whole node's."""
        own = self._table.own
        with self._drain_lock:
            own.refuse_at, own.cut_at = self._node.drain.deadlines
            own.drain_changed_at = self._drain_changed_at = changed_at = time.monotonic()
        self._membership.wake_all()
        while time.monotonic() < changed_at + FOLLOW_TIMEOUT_S:
            if all(row.drain_followed_at >= changed_at for row in self._table.others()):
                return
            await asyncio.sleep(_POLL_S)

    def remaining_work(self) -> list[str]:
        """What the other workers' drains wait for, less the tracked requests. Blocks."""
        table, names = self._table, list[str]()
        for number, row in table.taken().items():
            if row is not table.own and row.busy:
                with suppress(OSError):
                    names += msgspec.json.decode(table.work_file_of(number).read_bytes())
        return names

    def _run(self) -> None:
        try:
            while not self._is_stopping:
                self._membership.wait(HEARTBEAT_S)
                try:
                    self._follow_table()
                except Exception as error:
                    self._errors.note("workers", error)
        finally:
            self._membership.close()

    def _follow_table(self) -> None:
        table, node = self._table, self._node
        table.own.heartbeat_at = time.monotonic()
        self._report_deaths(table.release_dead_workers())
        self._warn_of_hangs()
        self._peers.publish_engine_load()
        followed_at = self._follow_drain()
        # One that retires takes no requests, and its checks fail as its app shuts down.
        staying = [row for row in table.others() if row.shutdown_state != ShutdownState.RETIRING]
        node.availability.set_peer_conditions({c for row in staying for c in row.held_conditions()})
        node.recheck()
        self._name_work()
        table.own.drain_followed_at = followed_at

    def _follow_drain(self) -> float:
        with self._drain_lock:
            newest = max(self._table.used(), key=lambda row: row.drain_changed_at)
            if newest.drain_changed_at > self._drain_changed_at:
                self._drain_changed_at = newest.drain_changed_at
                self._node.drain.follow(newest.refuse_at, newest.cut_at)
            return self._drain_changed_at

    def _name_work(self) -> None:
        if (names := self._node.drain.remaining_work()) != self._work_named:
            path = self._table.work_file_of(self._table.number)
            with suppress(OSError):  # the drain still waits for that work
                path.with_suffix(".new").write_bytes(msgspec.json.encode(names))
                path.with_suffix(".new").replace(path)
                self._work_named = names

    def _report_deaths(self, deaths: list[WorkerDeath]) -> None:
        notices, now = self._notices, time.monotonic()
        if now - self._death_warned_at > DEATH_WARNING_S:
            notices.clear("worker_died", "node")
        for pid, lost in deaths:
            self._death_warned_at = now
            notices.clear("worker_died", "node")
            failed = f"{lost} request{'' if lost == 1 else 's'} in flight"
            notices.warn("worker_died", f"worker {pid} died with {failed}", "node")

    def _warn_of_hangs(self) -> None:
        table, now = self._table, time.monotonic()
        hung = [str(row.pid) for row in table.taken().values() if table.is_hung(row, now)]
        if hung and self._peers.is_first():
            message = f"worker {', '.join(hung)} is hung, so its slots go to the others"
            self._notices.warn("worker_hung", message, "node")
        else:
            self._notices.clear("worker_hung", "node")
