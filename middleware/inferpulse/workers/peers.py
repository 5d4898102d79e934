"""The node's view of the other workers, read straight from the table."""

import time
from collections.abc import Callable, Collection
from typing import Any

from inferpulse.events.bus import Bus
from inferpulse.events.catalogue import OUTCOME_KINDS
from inferpulse.events.codes import Condition
from inferpulse.events.event import Event
from inferpulse.events.state import RequestTotals
from inferpulse.node.engine import EngineState, Load
from inferpulse.node.peers import PeerEngine, Peers, Worker
from inferpulse.workers.admission import TableGatePeers
from inferpulse.workers.row import UNKNOWN, WorkerRow, sum_totals
from inferpulse.workers.table import WorkerTable


class TablePeers(TableGatePeers, Peers):
    def __init__(
        self,
        bus: Bus,
        table: WorkerTable,
        engine: EngineState,
        wake: Callable[[list[WorkerRow]], None],
    ) -> None:
        super().__init__(table, wake)
        self._engine = engine
        bus.consume(["request_received"], self._count_arrival)
        bus.consume(OUTCOME_KINDS, self._count_outcome)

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

    def workers(self) -> list[Worker]:
        table, now = self._table, time.monotonic()
        return [
            Worker(row.instance_id, row.pid, row.in_flight, table.is_hung(row, now))
            for row in table.taken().values()
            if row is not table.own
        ]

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

    def _count_arrival(self, event: Event) -> None:
        self._table.own.received += 1

    def _count_outcome(self, event: Event) -> None:
        self._table.own.count_outcome(OUTCOME_KINDS[event.kind], event.data["reason"])


def _known(value: Any) -> Any:
    return None if value == UNKNOWN else value
