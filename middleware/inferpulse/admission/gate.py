"""Slots and a first-in-first-out queue. The caller holds the lock and supplies the time."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from inferpulse.node.peers import Demand

Refusal = Literal["overloaded", "kv_pressure"]
MAX_RETRY_AFTER_S = 60
_SMOOTHING = 0.2


@dataclass(slots=True, eq=False)
class Ticket:
    # Called when a waiting ticket gets its slot. Must not block.
    wake: Callable[[], object] | None = None
    admitted_at: float | None = None
    ahead: int = 0


class Admission:
    def __init__(
        self,
        limit: int | None,
        max_queue: int,
        max_kv_usage: float | None,
        kv_usage: Callable[[], float | None],
        elsewhere: Callable[[float | None], Demand],
    ) -> None:
        """`elsewhere` is given the time since which our first request has waited."""
        self.limit = limit
        self.max_queue = max_queue
        self.active = 0
        self._max_kv_usage = max_kv_usage
        self._kv_usage = kv_usage
        self._elsewhere = elsewhere
        self._waiting: OrderedDict[Ticket, float] = OrderedDict()
        self._mean_service_s: float | None = None

    @property
    def limited(self) -> bool:
        return self.limit is not None or self._max_kv_usage is not None

    @property
    def queued(self) -> int:
        return len(self._waiting)

    @property
    def waiting_since(self) -> float | None:
        return next(iter(self._waiting.values()), None)

    @property
    def node_demand(self) -> Demand:
        """This worker's and the others' together."""
        others = self._elsewhere(None)
        return Demand(self.active + others.active, self.queued + others.queued)

    @property
    def free(self) -> int | None:
        if self._blocker() is not None:
            return 0
        return None if self.limit is None else max(self.limit - self.node_demand.active, 0)

    def enter(self, ticket: Ticket, now: float) -> Refusal | None:
        """Admit or queue the ticket, or say why it is refused."""
        self.admit_waiting(now)
        if (blocker := self._blocker()) is None and not self._waiting:
            self.admit(ticket, now)
            return None
        demand = self.node_demand
        if demand.queued >= self.max_queue:
            return blocker or "overloaded"
        ticket.ahead = demand.active + demand.queued
        self._waiting[ticket] = now
        return None

    def admit(self, ticket: Ticket, now: float) -> None:
        ticket.admitted_at = now
        self.active += 1

    def leave(self, ticket: Ticket, now: float, *, served: bool) -> None:
        """Give back the ticket's slot or its place in the queue. Safe to call twice."""
        if ticket.admitted_at is None:
            self._waiting.pop(ticket, None)
            return
        if served:
            held, mean = now - ticket.admitted_at, self._mean_service_s
            self._mean_service_s = held if mean is None else mean + _SMOOTHING * (held - mean)
        ticket.admitted_at = None
        self.active -= 1
        if self._waiting:
            self.admit_waiting(now)

    def admit_waiting(self, now: float) -> None:
        while self._waiting and self._blocker() is None:
            ticket, _ = self._waiting.popitem(last=False)
            self.admit(ticket, now)
            if ticket.wake is not None:
                ticket.wake()

    def retry_after_s(self) -> int:
        """The time to serve the queue and one more request, at the observed service rate."""
        if self._mean_service_s is None:
            return 1
        demand = self.node_demand
        rate = max(demand.active, 1) / max(self._mean_service_s, 1e-6)
        return min(max(math.ceil((demand.queued + 1) / rate), 1), MAX_RETRY_AFTER_S)

    def _blocker(self) -> Refusal | None:
        if self.limit is not None:
            # A slot is left for each worker whose request came first, and no more: it may be hung.
            others = self._elsewhere(self.waiting_since)
            if self.active + others.active + others.earlier >= self.limit:
                return "overloaded"
        # With nothing running, a high reading is stale, and no request would come to refresh it.
        if self._max_kv_usage is not None and self.active:
            usage = self._kv_usage()
            if usage is not None and usage >= self._max_kv_usage:
                return "kv_pressure"
        return None
