"""One worker's row in shared memory. Only its holder writes it, so nobody waits to read it."""

import ctypes
import zlib
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from inferpulse.schema.codes import FAULT_CONDITIONS, Condition, Outcome
from inferpulse.schema.status import OUTCOME_REASONS, RequestTotals
from inferpulse.server.admission.adaptive.load_snapshot import BAND_FIELDS
from inferpulse.server.admission.request_policy import BANDS, REST
from inferpulse.server.admission.shares import COUNTERS, QueueKey

_OUTCOME_INDEXES = {ending: cell for cell, ending in enumerate(OUTCOME_REASONS)}
UNKNOWN = -1


class ShutdownState(IntEnum):
    RUNNING = 0
    SIGNALLED = 1
    # This worker stops, and the node goes on.
    RETIRING = 2


class WorkerDeath(NamedTuple):
    pid: int
    lost_requests: int


class WorkerRow(ctypes.Structure):
    """Every field is 8 aligned bytes, so a read never sees half a write. Times are monotonic,
    a clock that all processes share."""

    pid: int
    shutdown_state: int
    _fields_ = (
        # The holder. `pid` is written last, and is 0 in a free row.
        ("pid", ctypes.c_int64),
        ("instance", ctypes.c_int64),
        ("heartbeat_at", ctypes.c_double),
        ("loop_ran_at", ctypes.c_double),
        ("shutdown_state", ctypes.c_int64),
        # The `drain_changed_at` that it has acted on.
        ("drain_followed_at", ctypes.c_double),
        ("conditions", ctypes.c_int64),
        # Its requests.
        ("busy", ctypes.c_int64),
        ("active", ctypes.c_int64),
        ("queued", ctypes.c_int64),
        # The ends of its queue. `first` is all 0 if none may start, and `last` ends with its lead.
        ("first", ctypes.c_double * len(QueueKey._fields)),
        ("last", ctypes.c_double * (len(QueueKey._fields) + 1)),
        # For each tenant: its slots, and if it has a limit, since when it has waited, or 0.
        ("tenant_active", ctypes.c_int64 * (REST + 1)),
        ("tenant_since", ctypes.c_double * (REST + 1)),
        # Its load on a shared engine, under adaptive admission.
        ("bands", ctypes.c_double * (len(BANDS) * BAND_FIELDS)),
        ("has_bands", ctypes.c_int64),
        # Its engine, if that is not the others' too.
        ("running", ctypes.c_int64),
        ("waiting", ctypes.c_int64),
        ("kv_usage", ctypes.c_double),
        ("batch_slots", ctypes.c_int64),
        ("kv_capacity_tokens", ctypes.c_int64),
        # The rest outlives the holder, and the next one carries on from it.
        ("first_taken_at", ctypes.c_double),
        # The last drain or resume that it was asked for. The newest of all rows' is in force.
        ("drain_changed_at", ctypes.c_double),
        ("refuse_at", ctypes.c_double),
        ("cut_at", ctypes.c_double),
        ("probes", ctypes.c_int64),
        # A fair-queue counter is the sum of all rows' `charged`, and the largest of their `lifted`.
        ("charged", ctypes.c_double * COUNTERS),
        ("lifted", ctypes.c_double * COUNTERS),
        ("received", ctypes.c_int64),
        ("ended", ctypes.c_int64 * len(OUTCOME_REASONS)),
    )

    @property
    def instance_id(self) -> str:
        return f"{self.instance:08x}"

    @property
    def in_flight(self) -> int:
        ended = sum(
            self.ended[:]
        )  # first, so that a request that ends meanwhile is not counted as in flight
        return int(self.received - ended)

    def count_outcome(self, outcome: Outcome, reason: str | None, requests: int = 1) -> None:
        cell = _OUTCOME_INDEXES.get((outcome, reason or "none"), _OUTCOME_INDEXES[outcome, "none"])
        self.ended[cell] += requests

    def set_conditions(self, conditions: Iterable[Condition]) -> None:
        """Faults only: a worker that starts or stops does not stop the node."""
        held = set(conditions)
        self.conditions = sum(1 << n for n, name in enumerate(FAULT_CONDITIONS) if name in held)

    def held_conditions(self) -> set[Condition]:
        bits = self.conditions
        return {name for n, name in enumerate(FAULT_CONDITIONS) if bits >> n & 1}

    def release(self) -> list[WorkerDeath]:
        """The caller holds the row's lock. Returns a death if its holder did not stop cleanly."""
        death, expected = (
            WorkerDeath(self.pid, self.in_flight),
            self.shutdown_state != ShutdownState.RUNNING,
        )
        self.count_outcome("failed", "worker_died", death.lost_requests)
        self.pid = self.shutdown_state = self.conditions = 0
        self.busy = self.active = self.queued = self.has_bands = 0
        self.drain_followed_at = 0.0
        for array in (self.first, self.tenant_active, self.tenant_since):
            ctypes.memset(array, 0, ctypes.sizeof(array))
        self.running = self.waiting = self.kv_usage = UNKNOWN
        self.batch_slots = self.kv_capacity_tokens = UNKNOWN
        return [death] if death.pid and (death.lost_requests or not expected) else []


# Workers from before and after an upgrade must not read each other's rows.
LAYOUT = zlib.crc32(
    repr(
        (
            [field[0] for field in WorkerRow._fields_],
            ctypes.sizeof(WorkerRow),
            OUTCOME_REASONS,
            FAULT_CONDITIONS,
        )
    ).encode()
)


def sum_totals(rows: list[WorkerRow]) -> RequestTotals:
    """Endings are read first, so that never more have ended than were received."""
    columns = zip(*(row.ended[:] for row in rows), strict=True)
    ended = {key: n for key, n in zip(OUTCOME_REASONS, map(sum, columns), strict=True) if n}
    return RequestTotals(sum(row.received for row in rows), ended)
