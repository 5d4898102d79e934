"""Slots and a first-in-first-out queue. The caller holds the lock and supplies the time."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Refusal = Literal["overloaded", "kv_pressure"]
MAX_RETRY_AFTER_S = 60
_SMOOTHING = 0.2


@dataclass(slots=True, eq=False)
class Ticket:
    # Called when a waiting ticket gets its slot. Must not block.
    wake: Callable[[], object]
    admitted_at: float | None = None
    ahead: int = 0


class Admission:
    def __init__(
        self,
        limit: int | None,
        max_queue: int,
        max_kv_usage: float | None,
        kv_usage: Callable[[], float | None],
    ) -> None:
        self.limit = limit
        self.max_queue = max_queue
        self.active = 0
        self._max_kv_usage = max_kv_usage
        self._kv_usage = kv_usage
        self._waiting: OrderedDict[Ticket, None] = OrderedDict()
        self._mean_service_s: float | None = None

    @property
    def limited(self) -> bool:
        return self.limit is not None or self._max_kv_usage is not None

    @property
    def queued(self) -> int:
        return len(self._waiting)

    @property
    def free(self) -> int | None:
        if self._blocker() is not None:
            return 0
        return None if self.limit is None else self.limit - self.active

    def enter(self, ticket: Ticket, now: float) -> Refusal | None:
        """Admit or queue the ticket, or say why it is refused."""
        self.admit_waiting(now)
        if (blocker := self._blocker()) is None and not self._waiting:
            self._admit(ticket, now)
        elif len(self._waiting) < self.max_queue:
            ticket.ahead = self.active + len(self._waiting)
            self._waiting[ticket] = None
        else:
            return blocker or "overloaded"
        return None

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
        self.admit_waiting(now)

    def admit_waiting(self, now: float) -> None:
        while self._waiting and self._blocker() is None:
            ticket, _ = self._waiting.popitem(last=False)
            self._admit(ticket, now)
            ticket.wake()

    def retry_after_s(self) -> int:
        """The time to serve the queue and one more request, at the observed service rate."""
        if self._mean_service_s is None:
            return 1
        rate = max(self.active, 1) / max(self._mean_service_s, 1e-6)
        return min(max(math.ceil((len(self._waiting) + 1) / rate), 1), MAX_RETRY_AFTER_S)

    def _admit(self, ticket: Ticket, now: float) -> None:
        ticket.admitted_at = now
        self.active += 1

    def _blocker(self) -> Refusal | None:
        if self.limit is not None and self.active >= self.limit:
            return "overloaded"
        # With nothing running, a high reading is stale, and no request would come to refresh it.
        if self._max_kv_usage is not None and self.active:
            usage = self._kv_usage()
            if usage is not None and usage >= self._max_kv_usage:
                return "kv_pressure"
        return None
