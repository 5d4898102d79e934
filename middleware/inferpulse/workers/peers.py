"""The node's view of the other workers, read straight from the table."""

import time
from collections.abc import Callable
from typing import Any

from inferpulse.events.catalogue import OUTCOME_KINDS
from inferpulse.events.event import Event
from inferpulse.events.state import RequestTotals
from inferpulse.node.engine import Load
from inferpulse.node.peers import Demand, PeerEngine, Peers, Worker
from inferpulse.runtime import Runtime
from inferpulse.workers.row import UNKNOWN, WorkerRow, add_up
from inferpulse.workers.table import WorkerTable


class TablePeers(Peers):
    def __init__(
        self, runtime: Runtime, table: WorkerTable, nudge: Callable[[list[WorkerRow]], None]
    ) -> None:
        self._node = runtime.node
        self._table = table
        self._nudge = nudge
        runtime.bus.consume(["request_received"], self._count_arrival)
        runtime.bus.consume(OUTCOME_KINDS, self._count_outcome)
        runtime.node.availability.on_own_change = self.post_conditions

    def demand(self, waiting_since: float | None = None) -> Demand:
        active = queued = earlier = 0
        for row in self._table.others():
            active += row.active
            if waiting := row.queued:
                queued += waiting
                earlier += waiting_since is None or row.waiting_since < waiting_since
        return Demand(active, queued, earlier)

    def busy(self) -> bool:
        return any(row.open for row in self._table.others())

    def engines(self) -> list[PeerEngine]:
        return [
            PeerEngine(
                Load(_known(row.running), _known(row.waiting), _known(row.kv_usage)),
                _known(row.batch_slots),
                _known(row.kv_capacity_tokens),
            )
            for row in ([] if self._node.engine.shared else self._table.others())
        ]

    def books(self) -> RequestTotals:
        return add_up(self._table.used())

    def workers(self) -> list[Worker]:
        table, now = self._table, time.monotonic()
        return [
            Worker(row.instance_id, row.pid, row.in_flight, table.is_hung(row, now))
            for row in table.taken().values()
            if row is not table.own
        ]

    def requests_changed(self) -> None:
        node, own = self._node, self._table.own
        before = own.active + own.queued, own.waiting_since
        own.waiting_since = node.admission.waiting_since or 0
        own.active, own.queued = node.admission.active, node.admission.queued
        own.open = node.open_requests
        if node.drain.active and not own.open:
            self._nudge(self._table.others())
        elif node.admission.limited and (
            own.active + own.queued < before[0] or 0 < before[1] != own.waiting_since
        ):
            self._nudge([row for row in self._table.others() if row.queued])

    def post_conditions(self) -> None:
        own, before = self._table.own, self._table.own.conditions
        own.set_conditions(self._node.availability.own_conditions)
        if own.conditions != before:
            self._nudge(self._table.others())

    def post_engine(self) -> None:
        engine, own = self._node.engine, self._table.own
        values = *engine.load(), engine.facts.batch_slots, engine.facts.kv_capacity_tokens
        own.running, own.waiting, own.kv_usage, own.batch_slots, own.kv_capacity_tokens = (
            UNKNOWN if value is None else value for value in values
        )

    def _count_arrival(self, event: Event) -> None:
        self._table.own.received += 1

    def _count_outcome(self, event: Event) -> None:
        self._table.own.count_ending(OUTCOME_KINDS[event.kind], event.data["reason"])


def _known(value: Any) -> Any:
    return None if value == UNKNOWN else value
