"""Admission control: holds the slots and the queue, and applies the policy's decisions."""

import math
from collections import OrderedDict
from collections.abc import Callable
from threading import RLock
from typing import Literal, Protocol

import msgspec

from inferpulse.admission import policy
from inferpulse.admission.pacing import KvPacer
from inferpulse.admission.policy import (
    Demand,
    Limits,
    NodeStatus,
    Occupancy,
    Refusal,
    RequestDescription,
)

MAX_RETRY_AFTER_S = 60
_SMOOTHING = 0.2
_EMPTY = Occupancy()


class PeerDemand(Protocol):
    """The slots and queues of the node's other workers. Called under the lock."""

    def demand(self, waiting_since: float | None = None) -> Demand: ...

    def publish_demand(self, active: int, queued: int, waiting_since: float | None) -> None: ...


class EngineLimits(Protocol):
    @property
    def max_requests(self) -> int | None: ...

    @property
    def load_reports(self) -> int:
        """Rises with each new reading."""

    def kv_usage(self) -> float | None: ...


class Ticket(msgspec.Struct, eq=False):
    """One request's place at the gate. Only the gate changes it."""

    request: RequestDescription
    # Called when a ticket that waits is admitted or refused. It must not block.
    wake: Callable[[], object]
    state: Literal["waiting", "admitted", "left"] | Refusal
    since: float
    # The requests that were running or waiting when it began to wait.
    ahead: int = 0


class Gate:
    def __init__(
        self,
        limits: Limits,
        status: Callable[[], NodeStatus],
        engine: EngineLimits,
        peers: PeerDemand,
        now: Callable[[], float],
        lock: RLock,
    ) -> None:
        self._configured = limits
        self._is_configured = limits.max_concurrent is not None or limits.max_kv_usage is not None
        self._status = status
        self._engine = engine
        self._peers = peers
        self._now = now
        self._lock = lock
        self._active = 0
        self._waiting: OrderedDict[Ticket, None] = OrderedDict()
        # Set from a shortage of KV room until the queue is empty.
        self._pacer: KvPacer | None = None
        self._mean_service_s: float | None = None

    @property
    def limits(self) -> Limits:
        """The configured ones, and the engine's own where that is lower."""
        limits, most = self._configured, self._engine.max_requests
        if most is None:
            return limits
        return limits._replace(max_concurrent=min(most, limits.max_concurrent or most))

    def wants_body(self, received_at: float, *, can_refuse_early: bool) -> bool:
        """Whether to read a request's body before it enters. A slow upload must not hold a slot,
        and an unread one can reset the connection that carries our refusal."""
        if policy.refusal_for(received_at, self._status()) is not None:
            return not can_refuse_early
        return self._is_configured or self._engine.max_requests is not None

    def enter(self, request: RequestDescription, wake: Callable[[], object]) -> Ticket:
        """Every ticket must be handed to `leave`, whatever became of it."""
        with self._lock:
            now, limits, occupancy = self._now(), self._configured, _EMPTY
            # With no limit, occupancy decides nothing, and asking the other workers takes time.
            if self._is_configured or self._engine.max_requests is not None:
                self._admit_waiting(now)
                limits = self.limits
                occupancy = self._occupancy(limits)
            decision = policy.decide(request, self._status(), limits, occupancy)
            if decision == "admit":
                ticket = Ticket(request, wake, "admitted", now)
                self._active += 1
            elif decision == "wait":
                own, peers, _ = occupancy
                ahead = own.active + own.queued + peers.active + peers.queued
                ticket = Ticket(request, wake, "waiting", now, ahead)
                self._waiting[ticket] = None
                self._admit_waiting(now)
            else:
                ticket = Ticket(request, wake, decision, now)
            self._publish()
            return ticket

    def leave(self, ticket: Ticket, *, served: bool) -> None:
        """Give back the ticket's slot or its place in the queue. Safe to call twice."""
        with self._lock:
            now = self._now()
            if ticket.state == "admitted":
                self._active -= 1
                if self._pacer is not None:
                    self._pacer.allow_one_more()
                if served:
                    held, mean = now - ticket.since, self._mean_service_s
                    self._mean_service_s = (
                        held if mean is None else mean + _SMOOTHING * (held - mean)
                    )
            ticket.state = "left"
            if self._waiting:
                self._waiting.pop(ticket, None)
                self._admit_waiting(now)
            self._publish()

    def admit_waiting(self) -> None:
        """Call when room may have come free with no request leaving here."""
        with self._lock:
            if self._waiting:
                self._admit_waiting(self._now())
                self._publish()

    def refuse_waiting(self, refusal: Refusal) -> None:
        with self._lock:
            while self._waiting:
                ticket, _ = self._waiting.popitem(last=False)
                ticket.state = refusal
                ticket.wake()
            self._publish()

    def demand(self) -> Demand:
        """This worker's and the others' together."""
        peers = self._peers.demand()
        return Demand(self._active + peers.active, len(self._waiting) + peers.queued)

    def free_slots(self) -> int | None:
        """How many further requests would be admitted at once; `None` with no limit."""
        with self._lock:
            limits = self.limits
            if policy.refusal_for(self._now(), self._status()) or policy.find_shortage(
                limits, self._occupancy(limits)
            ):
                return 0
            most = limits.max_concurrent
            return None if most is None else max(most - self.demand().active, 0)

    def retry_after_s(self) -> int:
        """The time to serve the queue and one more request, at the observed service rate."""
        if self._mean_service_s is None:
            return 1
        demand = self.demand()
        rate = max(demand.active, 1) / max(self._mean_service_s, 1e-6)
        return min(max(math.ceil((demand.queued + 1) / rate), 1), MAX_RETRY_AFTER_S)

    def _admit_waiting(self, now: float) -> None:
        limits = self.limits
        while self._waiting:
            occupancy = self._occupancy(limits)
            shortage = policy.find_shortage(limits, occupancy)
            if shortage == "kv_pressure":
                self._pacer = KvPacer()
            if shortage is not None:
                return
            size, reading = policy.kv_release_size(limits, occupancy), self._engine.load_reports
            if (
                self._pacer is not None
                and self._active
                and not self._pacer.take(now, reading, size)
            ):
                return
            ticket, _ = self._waiting.popitem(last=False)
            ticket.state, ticket.since = "admitted", now
            self._active += 1
            ticket.wake()
        self._pacer = None

    def _occupancy(self, limits: Limits) -> Occupancy:
        return Occupancy(
            Demand(self._active, len(self._waiting)),
            self._peers.demand(next(iter(self._waiting)).since if self._waiting else None),
            None if limits.max_kv_usage is None else self._engine.kv_usage(),
        )

    def _publish(self) -> None:
        waiting_since = next(iter(self._waiting)).since if self._waiting else None
        self._peers.publish_demand(self._active, len(self._waiting), waiting_since)
