"""The node's view of the other workers, read straight from the table."""

import time
from collections.abc import Callable, Collection
from typing import Any

from inferpulse.schema.codes import Condition
from inferpulse.schema.engine import Load
from inferpulse.schema.status import RequestTotals, WorkerStatus
from inferpulse.server.node.engine import EngineState
from inferpulse.server.node.peers import PeerEngine, Peers
from inferpulse.server.requests.open_requests import OpenRequests
from inferpulse.server.requests.state import RequestState, Verdict
from inferpulse.server.workers.admission import TableGatePeers
from inferpulse.server.workers.row import UNKNOWN, ShutdownState, WorkerRow, sum_totals
from inferpulse.server.workers.table import WorkerTable


class TablePeers(TableGatePeers, Peers):
    def __init__(
        self,
        requests: OpenRequests,
        table: WorkerTable,
        engine: EngineState,
        wake: Callable[[list[WorkerRow]], None],
    ) -> None:
        super().__init__(table, wake)
        self._engine = engine
        requests.on_received.append(self._count_arrival)
        requests.on_ended.insert(0, self._count_outcome)

    def busy(self) -> bool:
        return any(row.busy for row in self._table.others())

    def engines(self) -> list[PeerEngine]:
        return [
            PeerEngine(
                Load(_known(row.running), _known(row.waiting), _known(row.kv_usage)),
                _known(row.batch_slots),
                _known(row.kv_capacity_tokens),
            )
            for row in ([] if self._engine.shared else self._table.others())
        ]

    def totals(self) -> RequestTotals:
        return sum_totals(self._table.used())

    def workers(self) -> list[WorkerStatus]:
        table, now = self._table, time.monotonic()
        return [
            WorkerStatus(row.instance_id, row.pid, row.in_flight, table.is_hung(row, now))
            for row in table.taken().values()
            if row is not table.own
        ]

    def started_at(self) -> float:
        return float(self._table.used()[0].first_taken_at)

    def is_first(self) -> bool:
        table = self._table
        rows = [row for row in table.used() if row is table.own or row in table.others()]
        staying = [row for row in rows if row.shutdown_state != ShutdownState.RETIRING] or rows
        return bool(staying) and staying[0] is table.own

    def publish_busy(self, busy: bool, *, draining: bool) -> None:
        own = self._table.own
        was_busy, own.busy = own.busy, busy
        if draining and was_busy and not busy:
            self._wake(self._table.others())

    def count_probe(self) -> None:
        self._table.own.probes += 1

    def probes(self) -> int:
        return sum(row.probes for row in self._table.used() if row is not self._table.own)

    def publish_conditions(self, conditions: Collection[Condition]) -> None:
        own, before = self._table.own, self._table.own.conditions
        own.set_conditions(conditions)
        if own.conditions != before:
            self._wake(self._table.others())

    def publish_engine_load(self) -> None:
        engine, own = self._engine, self._table.own
        values = *engine.load(), engine.facts.batch_slots, engine.facts.kv_capacity_tokens
        own.running, own.waiting, own.kv_usage, own.batch_slots, own.kv_capacity_tokens = (
            UNKNOWN if value is None else value for value in values
        )

    def _count_arrival(self) -> None:
        self._table.own.received += 1

    def _count_outcome(self, state: RequestState, verdict: Verdict) -> None:
        self._table.own.count_outcome(verdict.outcome, verdict.reason)


def _known(value: Any) -> Any:
    return None if value == UNKNOWN else value
