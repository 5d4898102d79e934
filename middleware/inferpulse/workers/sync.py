"""What each worker does a few times a second to keep in step with the others."""

import math
import threading
import time

from inferpulse.devices.hardware import Hardware
from inferpulse.events.bus import Bus
from inferpulse.events.notices import Notices
from inferpulse.node.controller import Node
from inferpulse.node.fault_conditions import FaultConditions
from inferpulse.storage.incidents import Incidents
from inferpulse.workers.peers import TablePeers
from inferpulse.workers.reports import Reports, WorkerReport
from inferpulse.workers.row import ShutdownState, WorkerDeath, WorkerRow
from inferpulse.workers.table import WorkerTable

DEATH_WARNING_S = 60.0


class PeerSync:
    def __init__(
        self,
        bus: Bus,
        notices: Notices,
        table: WorkerTable,
        peers: TablePeers,
        reports: Reports,
        node: Node,
        hardware: Hardware,
        fault_conditions: FaultConditions,
        incidents: Incidents,
    ) -> None:
        self._bus = bus
        self._notices = notices
        self._table = table
        self._peers = peers
        self._reports = reports
        self._node = node
        self._hardware = hardware
        self._fault_conditions = fault_conditions
        self._incidents = incidents
        # The routes post a drain from the server's loop, and it is followed from another thread.
        self._drain_lock = threading.Lock()
        self._drain_changed_at = 0.0
        self._death_warned_at = -math.inf

    @property
    def is_reporter(self) -> bool:
        """One worker reads the devices and reports for the node as a whole."""
        return bool(self._table.own.reporting_since)

    def follow_table(self) -> None:
        table, node = self._table, self._node
        table.own.heartbeat_at = time.monotonic()
        self._report_deaths(table.release_dead_workers())
        others = table.others()
        self._choose_reporter(others)
        table.own.seq = self._bus.seq
        self._peers.publish_engine_load()
        self._follow_drain()
        # One that retires takes no requests, and its checks fail as its app shuts down.
        staying = [row for row in others if row.shutdown_state != ShutdownState.RETIRING]
        node.availability.set_peer_conditions({c for row in staying for c in row.held_conditions()})
        node.recheck()
        for device in self._hardware.set_reporting(self.is_reporter):
            self._fault_conditions.forget_device(device)

    def exchange_reports(self) -> None:
        reports = self._reports
        self._warn_of_hangs()
        try:
            reports.save()
        except OSError as error:
            message = f"this worker's counts cannot be shared, so they stand still: {error}"
            self._notices.warn("worker_report", message, "node")
        else:
            self._notices.clear("worker_report", "node")
        reports.load()
        self._incidents.add_from_peers([e for r in reports.by_row.values() for e in r.incidents])
        shared = next(
            (report for report in reports.current()[1:] if report.devices), WorkerReport()
        )
        self._hardware.mirror(shared.devices, shared.energy_per_token)

    def publish_drain(self) -> None:
        """Make this worker's drain, or its having resumed, the whole node's."""
        own = self._table.own
        with self._drain_lock:
            own.refuse_at, own.cut_at = self._node.drain.deadlines
            own.drain_changed_at = self._drain_changed_at = time.monotonic()

    def _follow_drain(self) -> None:
        with self._drain_lock:
            newest = max(self._table.used(), key=lambda row: row.drain_changed_at)
            if newest.drain_changed_at > self._drain_changed_at:
                self._drain_changed_at = newest.drain_changed_at
                self._node.drain.follow(newest.refuse_at, newest.cut_at)

    def _report_deaths(self, deaths: list[WorkerDeath]) -> None:
        notices, now = self._notices, time.monotonic()
        if now - self._death_warned_at > DEATH_WARNING_S:
            notices.clear("worker_died", "node")
        for pid, lost in deaths:
            self._death_warned_at = now
            notices.clear("worker_died", "node")
            failed = f"{lost} request{'' if lost == 1 else 's'} in flight"
            notices.warn("worker_died", f"worker {pid} died with {failed}", "node")

    def _choose_reporter(self, others: list[WorkerRow]) -> None:
        """The newest claim wins, so that a worker which comes back from a hang gives way."""
        own = self._table.own
        rows = [row for row in self._table.used() if row is own or row in others]
        eligible = [row for row in rows if row.shutdown_state != ShutdownState.RETIRING] or rows
        if max(eligible, key=lambda row: row.reporting_since) is not own:
            own.reporting_since = 0.0
        elif not own.reporting_since:
            own.reporting_since = time.monotonic()

    def _warn_of_hangs(self) -> None:
        table, now = self._table, time.monotonic()
        hung = [str(row.pid) for row in table.taken().values() if table.is_hung(row, now)]
        if hung and self.is_reporter:
            message = f"worker {', '.join(hung)} is hung, so its slots go to the others"
            self._notices.warn("worker_hung", message, "node")
        else:
            self._notices.clear("worker_hung", "node")
