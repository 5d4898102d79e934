"""Admission control: holds the slots and the queue, and applies the policies' decisions."""

import math
from collections import Counter
from collections.abc import Callable
from threading import RLock
from typing import Any, Protocol

from inferpulse.server.admission import policy
from inferpulse.server.admission.adaptive.control import AdaptiveControl, Room
from inferpulse.server.admission.pacing import KvPacer
from inferpulse.server.admission.peers import GatePeers, QueueEnds
from inferpulse.server.admission.policy import Demand, Limits, NodeStatus, Occupancy
from inferpulse.server.admission.queue import Backlog, FairQueue
from inferpulse.server.admission.shares import Shares, queue_key
from inferpulse.server.admission.sizes import SizeEstimates
from inferpulse.server.admission.ticket import Refusal, RequestDescription, Ticket

MAX_RETRY_AFTER_S = 60
# With no `queue_timeout`, a request that later ones have been passing for this long is refused.
STARVED_S = 300.0
# A request that is held back lets a few others go first, until it has waited this long.
PASSED_FOR_S = 10.0
_PASSING = 16
_SMOOTHING = 0.2


class EngineLimits(Protocol):
    @property
    def max_requests(self) -> int | None: ...

    @property
    def context_tokens(self) -> int | None: ...

    @property
    def load_reports(self) -> int:
        """Rises with each new reading."""

    def kv_usage(self) -> float | None: ...


class Gate:
    def __init__(
        self,
        limits: Limits,
        status: Callable[[], NodeStatus],
        engine: EngineLimits,
        peers: GatePeers,
        now: Callable[[], float],
        lock: RLock,
        adaptive: AdaptiveControl | None = None,
    ) -> None:
        self.adaptive = adaptive
        self._configured = limits
        self._is_configured = limits.any or adaptive is not None
        self._status = status
        self._engine = engine
        self._peers = peers
        self._now = now
        self._lock = lock
        self._shares = Shares(peers.counters())
        self._sizes = SizeEstimates()
        self._queue = FairQueue(self._shares)
        self._active = 0
        # Those that were admitted under a limit, each with whether its prompt's size is known.
        self._running: dict[Ticket, bool] = {}
        self._active_by_share: Counter[int] = Counter()
        # Set from a shortage of KV room until the queue is empty.
        self._pacer: KvPacer | None = None
        self._mean_service_s: float | None = None
        # When the newest request that has been admitted came.
        self._served_until = -math.inf

    @property
    def limits(self) -> Limits:
        """The configured ones, and the engine's own where that is lower."""
        limits, most = self._configured, self._engine.max_requests
        if most is None:
            return limits
        return limits._replace(max_concurrent=min(most, limits.max_concurrent or most))

    @property
    def has_limit(self) -> bool:
        return self._is_configured or self._engine.max_requests is not None

    def wants_body(self, received_at: float, *, can_refuse_early: bool) -> bool:
        """Whether to read a request's body before it enters. A slow upload must not hold a slot,
        and an unread one can reset the connection that carries our refusal."""
        if policy.refusal_for(received_at, self._status()) is not None:
            return not can_refuse_early
        return self.has_limit

    def enter_freely(self, request: RequestDescription) -> Ticket | None:
        """As `enter`, if there is nothing to decide: no limit is set, and the node takes work."""
        with self._lock:
            if self.has_limit or policy.refusal_for(request.received_at, self._status()):
                return None
            self._active += 1
            if self._peers.exist:
                self._publish()
            return Ticket(request, _do_nothing, "admitted", self._now())

    def enter(self, request: RequestDescription, wake: Callable[[], object]) -> Ticket:
        """Every ticket must be handed to `leave`, whatever became of it."""
        with self._lock:
            if (ticket := self.enter_freely(request)) is not None:
                return ticket
            now = self._now()
            if (refusal := policy.refusal_for(request.received_at, self._status())) is not None:
                return Ticket(request, wake, refusal, now)
            ticket = self._decide(request, wake, now)
            self._publish()
            return ticket

    def leave(self, ticket: Ticket, *, served: bool) -> None:
        """Give back the ticket's slot or its place in the queue. Safe to call twice."""
        with self._lock:
            now = self._now()
            if ticket.state == "admitted":
                self._active -= 1
                if ticket in self._running:
                    self._finish(ticket, now, served=served)
            elif ticket.state == "waiting":
                self._take_out(ticket, now)
            ticket.state = "left"
            if self._queue:
                self._admit_waiting(now)
            if self._peers.exist:
                self._publish()

    def admit_waiting(self) -> None:
        """Call when room may have come free with no request leaving here."""
        if self._queue or (self.adaptive is not None and self._peers.exist):
            with self._lock:
                now = self._now()
                if self.adaptive is not None:
                    self.adaptive.engine_changed()
                self._admit_waiting(now)
                self._push_out_excess(now)
                self._publish()

    def tick(self, now: float) -> None:
        """Charges the tokens that have been served, and answers those who wait in vain."""
        with self._lock:
            for ticket in self._running:
                self._charge(ticket)
            if (adaptive := self.adaptive) is not None:
                adaptive.tick(now)
                for ticket in adaptive.too_late(now):
                    self._refuse(ticket, "overloaded", now)
            while self._configured.refuses_starved and (oldest := next(iter(self._queue), None)):
                if oldest.since >= min(now - STARVED_S, self._served_until):
                    break
                self._refuse(oldest, "overloaded", now)
            self._publish()

    def refuse_waiting(self, refusal: Refusal) -> None:
        with self._lock:
            for ticket in list(self._queue):
                self._refuse(ticket, refusal, self._now())
            self._publish()

    def demand(self) -> Demand:
        """This worker's and the others' together."""
        peers = self._peers.demand()
        return Demand(self._active + peers.active, len(self._queue) + peers.queued)

    def free_slots(self) -> int | None:
        """How many further requests would be admitted at once; `None` with no limit."""
        with self._lock:
            limits, now = self.limits, self._now()
            if policy.refusal_for(now, self._status()) or policy.find_shortage(
                limits, self._occupancy(limits, None)
            ):
                return 0
            most = limits.max_concurrent
            free = [] if most is None else [max(most - self.demand().active, 0)]
            if (room := self.adaptive_room()) is not None:
                free.append(room.free_requests)
            return min(free, default=None)

    def adaptive_room(self) -> Room | None:
        with self._lock:
            return None if self.adaptive is None else self.adaptive.room(self._now())

    def describe(self) -> dict[str, Any]:
        """`admission` in `/pulse/state`."""
        with self._lock:
            adaptive, room = self.adaptive, self.adaptive_room()
            return {
                "mode": "fixed" if adaptive is None else "adaptive",
                "signal": None if adaptive is None else adaptive.signal.source,
                "reserved_slots": None if room is None else room.reserved_slots,
                "prediction_error_ratio": None if adaptive is None else adaptive.error.median,
            }

    def retry_after_s(self, ticket: Ticket | None = None) -> int:
        """The ticket's own estimate. Otherwise it is the time to serve the queue and one more
        request, at the observed service rate."""
        seconds = None if ticket is None else ticket.retry_after_s
        if seconds is None and self._mean_service_s is not None:
            demand = self.demand()
            seconds = (demand.queued + 1) * self._mean_service_s / max(demand.active, 1)
        return min(max(math.ceil(round(seconds or 0, 6)), 1), MAX_RETRY_AFTER_S)

    def _decide(
        self, request: RequestDescription, wake: Callable[[], object], now: float
    ) -> Ticket:
        queue, adaptive = self._queue, self.adaptive
        # Its caller is still here, and reads the decision from the ticket.
        ticket = Ticket(request, _do_nothing, "waiting", now)
        queue.choose_share(ticket)
        self._sizes.estimate(ticket, self._engine.context_tokens)
        queue.add(ticket)
        self._publish_tenant(ticket)
        ahead = queue.ahead_of(ticket) if len(queue) > 1 else Backlog()
        if adaptive is not None and not adaptive.arrive(ticket, ahead, now):
            self._refuse(ticket, "overloaded", now)
            return ticket
        shortage = self._admit_waiting(now)
        if ticket.state == "waiting":
            peers = self._peers.demand()
            ticket.ahead = self._active + peers.active + peers.queued + round(ahead.requests)
            self._push_out_excess(now, shortage or "overloaded", arrival=ticket)
        ticket.wake = wake
        return ticket

    def _admit_waiting(self, now: float) -> Refusal | None:
        """Returns what keeps the rest waiting."""
        limits, adaptive = self.limits, self.adaptive
        while (ticket := self._queue.first(self._is_capped)) is not None:
            occupancy = self._occupancy(limits, ticket)
            if (shortage := policy.find_shortage(limits, occupancy)) is not None:
                self._pacer = KvPacer() if shortage == "kv_pressure" else self._pacer
                return shortage
            if adaptive is not None:
                if (ticket := self._choose_adaptively(adaptive, ticket, occupancy, now)) is None:
                    return "overloaded"
                if adaptive.would_be_late(ticket, now, others_wait=len(self._queue) > 1):
                    self._refuse(ticket, "overloaded", now)
                    continue
            if self._pacer is not None and self._active:
                size = policy.kv_release_size(limits, occupancy)
                if not self._pacer.take(now, self._engine.load_reports, size):
                    return "overloaded"
            self._admit(ticket, now)
        return None

    def _choose_adaptively(
        self, adaptive: AdaptiveControl, first: Ticket, occupancy: Occupancy, now: float
    ) -> Ticket | None:
        earlier = occupancy.peers.earlier
        if (reason := adaptive.reason_to_hold(first, earlier, now)) is None:
            return first
        others: list[Ticket] = []
        if reason == "kv" and adaptive.has_time_to_spare(first, now):
            # Only its own tenant's, so that no tenant gains on another by sending small requests.
            others = self._queue.smaller_behind(first, _PASSING)
        # Shorter prompts would use up the streams' slack for ever, but not the long ones' turn.
        elif reason == "long_prompt" or (
            reason == "token_time" and now - first.since <= PASSED_FOR_S
        ):
            others = self._queue.after(first, _PASSING)
        for ticket in others:
            if not self._is_capped(ticket) and not adaptive.reason_to_hold(ticket, earlier, now):
                return ticket
        return None

    def _push_out_excess(
        self, now: float, refusal: Refusal = "overloaded", arrival: Ticket | None = None
    ) -> None:
        """Of all the workers' queues, the least deserving goes. Its own worker refuses it."""
        while self._queue and self.demand().queued > self._configured.max_queue:
            last, ticket = self._queue.last()
            theirs = [ends.last for ends in self._peers.queue_ends() if ends.last is not None]
            # A worker that is slow to do so must not let the queue grow.
            excess = self.demand().queued - self._configured.max_queue
            is_theirs = any(other.deserves_less(last) for other in theirs)
            if is_theirs and (arrival is None or excess <= len(theirs)):
                return
            self._refuse(ticket, refusal, now)

    def _is_capped(self, ticket: Ticket) -> bool:
        share = ticket.request.policy.share
        if share.max_concurrent is None:
            return False
        since = self._queue.oldest_of(share.number) if self._peers.exist else None
        taken = self._peers.taken_by_tenant(share.number, since or ticket.since)
        return self._active_by_share[share.number] + taken >= share.max_concurrent

    def _admit(self, ticket: Ticket, now: float) -> None:
        self._active += 1
        self._active_by_share[ticket.request.policy.share.number] += 1
        self._take_out(ticket, now, is_admitted=True)
        self._served_until = max(self._served_until, ticket.since)
        ticket.state, ticket.since, self._running[ticket] = "admitted", now, False
        self._shares.start(ticket)
        ticket.wake()

    def _refuse(self, ticket: Ticket, refusal: Refusal, now: float) -> None:
        self._take_out(ticket, now)
        ticket.state = refusal
        ticket.wake()

    def _take_out(self, ticket: Ticket, now: float, *, is_admitted: bool = False) -> None:
        self._queue.remove(ticket)
        self._publish_tenant(ticket)
        if not self._queue:
            self._pacer = None
        if self.adaptive is not None:
            self.adaptive.stop_waiting(ticket, now, is_admitted=is_admitted)

    def _finish(self, ticket: Ticket, now: float, *, served: bool) -> None:
        if self.adaptive is not None:
            self.adaptive.leave(ticket, now, served=served)
        outputs = self._charge(ticket)
        del self._running[ticket]
        self._active_by_share[ticket.request.policy.share.number] -= 1
        self._publish_tenant(ticket)
        if self._pacer is not None:
            self._pacer.allow_one_more()
        if not served:
            return
        if outputs:
            self._sizes.learn_output(ticket, outputs / ticket.request.choices)
        elif ticket.request.operation != "embeddings":
            self._shares.charge(ticket, ticket.request.choices * ticket.output_tokens)
        held, mean = now - ticket.since, self._mean_service_s
        self._mean_service_s = held if mean is None else mean + _SMOOTHING * (held - mean)

    def _charge(self, ticket: Ticket) -> int:
        """Returns its outputs so far."""
        progress = ticket.request.progress
        outputs = progress.outputs()
        # What was cached is known only once it has been scheduled.
        is_due = not self._running[ticket] and (outputs or progress.is_done())
        if is_due and (prompt := progress.prompt()).tokens is not None:
            self._running[ticket] = True
            self._sizes.learn_prompt(ticket, prompt)
            ticket.take_size(prompt)
        self._shares.charge(ticket, outputs)
        return outputs

    def _occupancy(self, limits: Limits, first: Ticket | None) -> Occupancy:
        peers = self._peers.demand()
        if peers.queued:
            rank = None if first is None else self._shares.rank(queue_key(first))
            keys = (ends.first for ends in self._peers.queue_ends() if ends.first is not None)
            earlier = sum(rank is None or self._shares.rank(key) < rank for key in keys)
            peers = peers._replace(earlier=earlier)
        kv_usage = None if limits.max_kv_usage is None else self._engine.kv_usage()
        return Occupancy(Demand(self._active, len(self._queue)), peers, kv_usage)

    def _publish(self) -> None:
        if not self._peers.exist:
            return
        ends = _NO_QUEUE
        if self._queue:
            first = self._queue.first(self._is_capped)
            ends = QueueEnds(None if first is None else queue_key(first), self._queue.last()[0])
        if self.adaptive is not None:
            self._peers.publish_bands(self.adaptive.own_bands(self._now()))
        is_over = bool(self._queue) and self.demand().queued > self._configured.max_queue
        self._peers.publish_demand(self._active, len(self._queue), ends, is_over=is_over)

    def _publish_tenant(self, ticket: Ticket) -> None:
        number, _, _, limit = ticket.request.policy.share
        if limit is not None and self._peers.exist:
            waiting_since = self._queue.oldest_of(number)
            self._peers.publish_tenant(number, self._active_by_share[number], waiting_since)


_NO_QUEUE = QueueEnds()


def _do_nothing() -> None:
    pass
