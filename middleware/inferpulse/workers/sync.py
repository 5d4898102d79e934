"""What each worker does a few times a second to keep in step with the others."""

import math
import time

from inferpulse.runtime import Runtime
from inferpulse.workers.peers import TablePeers
from inferpulse.workers.reports import Report, Reports
from inferpulse.workers.row import Death, Leaving, WorkerRow
from inferpulse.workers.table import WorkerTable

DEATH_WARNING_S = 60.0


class PeerSync:
    def __init__(
        self, runtime: Runtime, table: WorkerTable, peers: TablePeers, reports: Reports
    ) -> None:
        self._runtime = runtime
        self._table = table
        self._peers = peers
        self._reports = reports
        self._obeyed_order_at = 0.0
        self._death_warned_at = -math.inf

    @property
    def is_reporter(self) -> bool:
        """One worker reads the devices and speaks for the node as a whole."""
        return bool(self._table.own.reporting_since)

    def follow_table(self) -> None:
        runtime, table, node = self._runtime, self._table, self._runtime.node
        table.own.heard_at = time.monotonic()
        self.report_deaths(table.reap())
        others = table.others()
        self._choose_reporter(others)
        # One that retires takes no requests, and its checks fail as its app shuts down.
        staying = [row for row in others if row.leaving != Leaving.RETIRING]
        with runtime.bus.lock:
            table.own.seq = runtime.bus.seq
            self._peers.post_engine()
            self._obey_order()
            node.availability.set_elsewhere({c for row in staying for c in row.held_conditions()})
            node.reconsider(runtime.clock.monotonic())
            runtime.set_reporting(self.is_reporter)

    def exchange_reports(self) -> None:
        runtime, reports = self._runtime, self._reports
        self._warn_of_hangs()
        try:
            reports.save()
        except OSError as error:
            message = f"this worker's counts cannot be shared, so they stand still: {error}"
            runtime.notices.warn("worker_report", message, "node")
        else:
            runtime.notices.clear("worker_report", "node")
        reports.load()
        runtime.incidents.adopt([e for r in reports.by_row.values() for e in r.incidents])
        shared = next((report for report in reports.current()[1:] if report.devices), None)
        shared = shared or Report()
        runtime.hardware.mirror(shared.devices, shared.energy_per_token)

    def post_order(self) -> None:
        """Make this worker's drain, or its having resumed, the whole node's."""
        own, drain = self._table.own, self._runtime.node.drain
        with self._runtime.bus.lock:
            own.refuse_at, own.cut_at = drain.deadlines
            own.ordered_at = self._obeyed_order_at = time.monotonic()

    def report_deaths(self, deaths: list[Death]) -> None:
        notices, now = self._runtime.notices, time.monotonic()
        if now - self._death_warned_at > DEATH_WARNING_S:
            notices.clear("worker_died", "node")
        for pid, lost in deaths:
            self._death_warned_at = now
            notices.clear("worker_died", "node")
            failed = f"{lost} request{'' if lost == 1 else 's'} in flight"
            notices.warn("worker_died", f"worker {pid} died with {failed}", "node")

    def _obey_order(self) -> None:
        newest = max(self._table.used(), key=lambda row: row.ordered_at)
        if newest.ordered_at > self._obeyed_order_at:
            self._obeyed_order_at = newest.ordered_at
            self._runtime.node.drain.follow(newest.refuse_at, newest.cut_at)

    def _choose_reporter(self, others: list[WorkerRow]) -> None:
        """The newest claim wins, so that a worker which comes back from a hang gives way."""
        own = self._table.own
        rows = [row for row in self._table.used() if row is own or row in others]
        fit = [row for row in rows if row.leaving != Leaving.RETIRING] or rows
        if max(fit, key=lambda row: row.reporting_since) is not own:
            own.reporting_since = 0.0
        elif not own.reporting_since:
            own.reporting_since = time.monotonic()

    def _warn_of_hangs(self) -> None:
        table, now = self._table, time.monotonic()
        hung = [str(row.pid) for row in table.taken().values() if table.is_hung(row, now)]
        if hung and self.is_reporter:
            message = f"worker {', '.join(hung)} is hung, so its slots go to the others"
            self._runtime.notices.warn("worker_hung", message, "node")
        else:
            self._runtime.notices.clear("worker_hung", "node")
