"""The other workers' slots, queues and fair shares, read straight from the table."""

import itertools
from collections.abc import Callable, Sequence

from msgspec.structs import astuple

from inferpulse.server.admission.adaptive.load_snapshot import BAND_FIELDS, Band
from inferpulse.server.admission.peers import GatePeers, QueueEnds
from inferpulse.server.admission.policy import Demand
from inferpulse.server.admission.shares import Counters, EvictionCandidate, QueueKey
from inferpulse.server.workers.row import WorkerRow
from inferpulse.server.workers.table import WorkerTable

_NO_KEY = [0.0] * len(QueueKey._fields)


class TableCounters(Counters):
    """A row has one writer. Two workers may lift a counter at once, so lifts do not add up."""

    def __init__(self, table: WorkerTable) -> None:
        self._table = table

    def get(self, number: int) -> float:
        charged = lifted = 0.0
        for row in self._table.used():
            charged, lifted = charged + row.charged[number], max(lifted, row.lifted[number])
        return charged + lifted

    def add(self, number: int, amount: float) -> None:
        self._table.own.charged[number] += amount

    def lift(self, number: int, to: float) -> None:
        if to > self.get(number):
            charged = sum(row.charged[number] for row in self._table.used())
            self._table.own.lifted[number] = to - charged


class TableGatePeers(GatePeers):
    exist = True

    def __init__(self, table: WorkerTable, wake: Callable[[list[WorkerRow]], None]) -> None:
        self._table = table
        self._wake = wake

    def counters(self) -> Counters:
        return TableCounters(self._table)

    def demand(self) -> Demand:
        active = queued = 0
        for row in self._table.others():
            active, queued = active + row.active, queued + row.queued
        return Demand(active, queued)

    def queue_ends(self) -> list[QueueEnds]:
        ends = []
        for row in self._table.others():
            if row.queued:
                first, (*last, lead) = row.first[:], row.last[:]
                ends.append(
                    QueueEnds(
                        _queue_key(first) if first[-1] else None,
                        EvictionCandidate(_queue_key(last), lead),
                    )
                )
        return ends

    def taken_by_tenant(self, share: int, since: float) -> int:
        rows = self._table.others()
        return sum(row.tenant_active[share] + (0 < row.tenant_since[share] < since) for row in rows)

    def bands(self) -> list[Sequence[Band]]:
        rows = (row.bands[:] for row in self._table.others() if row.has_bands)
        return [
            [Band(*row[at : at + BAND_FIELDS]) for at in range(0, len(row), BAND_FIELDS)]
            for row in rows
        ]

    def publish_demand(self, active: int, queued: int, ends: QueueEnds, *, is_over: bool) -> None:
        own = self._table.own
        held_before, first_before, queued_before = (
            own.active + own.queued,
            own.first[-1],
            own.queued,
        )
        if first_before or ends.first is not None:
            own.first[:] = ends.first or _NO_KEY
        if ends.last is not None:
            own.last[:] = *ends.last.key, ends.last.lead
        own.active, own.queued = active, queued
        # Room has come free, another worker's request may now be the first, or one must give way.
        if (
            active + queued < held_before
            or 0 < first_before != own.first[-1]
            or (is_over and queued > queued_before)
        ):
            self._wake([row for row in self._table.used() if row.queued and row is not own])

    def publish_tenant(self, share: int, active: int, waiting_since: float | None) -> None:
        own = self._table.own
        own.tenant_active[share], own.tenant_since[share] = active, waiting_since or 0

    def publish_bands(self, bands: Sequence[Band]) -> None:
        own = self._table.own
        own.bands[:], own.has_bands = list(itertools.chain(*map(astuple, bands))), True


def _queue_key(values: list[float]) -> QueueKey:
    *numbers, since = values
    return QueueKey._make((*map(int, numbers), since))
