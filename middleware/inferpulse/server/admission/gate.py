"""Admission control: holds the slots and the queue, and applies the policies' decisions."""

import math
from collections.abc import Callable
from threading import RLock
from typing import Any, Protocol

from inferpulse.schema.admission import Refused, Rule
from inferpulse.server.admission import policy
from inferpulse.server.admission.adaptive.control import AdaptiveControl, Room
from inferpulse.server.admission.pacing import KvPacer
from inferpulse.server.admission.peers import GatePeers, QueueEnds
from inferpulse.server.admission.policy import Demand, Limits, NodeStatus, Occupancy
from inferpulse.server.admission.queue import Backlog, FairQueue
from inferpulse.server.admission.running import RunningRequests
from inferpulse.server.admission.shares import OUTPUT_WEIGHT, Shares, queue_key
from inferpulse.server.admission.sizes import SizeEstimates
from inferpulse.server.admission.strangers import Strangers
from inferpulse.server.admission.ticket import Refusal, RequestDescription, Ticket

MAX_RETRY_AFTER_S = 60
# With no `queue_timeout`, a request that later ones have been passing for this long is refused.
STARVED_S = 300.0
# A prefill node keeps a prompt's blocks for 30 s, unless the decode engine has asked for them.
PREFILLED_WAIT_S = 20.0


class EngineLimits(Protocol):
    @property
    def max_requests(self) -> int | None: ...

    @property
    def context_tokens(self) -> int | None: ...

    @property
    def load_reports(self) -> int:
        """Rises with each new reading."""

    @property
    def is_paired(self) -> bool:
        """Each request also runs on another node, and the two halves wait for each other."""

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
        build_adaptive: Callable[[SizeEstimates, FairQueue], AdaptiveControl] | None = None,
    ) -> None:
        self._configured = limits
        self._status = status
        self._engine = engine
        self._peers = peers
        self._now = now
        self._lock = lock
        self._shares = Shares(peers.counters())
        self._sizes = SizeEstimates()
        self._queue = FairQueue(self._shares)
        self._strangers = Strangers()
        self.adaptive = build_adaptive(self._sizes, self._queue) if build_adaptive else None
        self._active = 0
        self._running = RunningRequests(self._shares, self._sizes)
        # Of those, the ones whose callers are strangers until the app has answered.
        self._on_trial: dict[Ticket, None] = {}
        # The waiting requests whose prompts another node has computed.
        self._prefilled: dict[Ticket, None] = {}
        # What last kept the queue's first request waiting.
        self._held_by: Rule | None = None
        # Set from a shortage of KV room until the queue is empty.
        self._pacer: KvPacer | None = None
        # When the newest request that has been admitted came, and when a known caller's last was.
        self._served_until = self._served_known_at = -math.inf

    @property
    def limits(self) -> Limits:
        """The configured ones, and the engine's own where that is lower."""
        limits, most = self._configured, self._engine.max_requests
        if self._engine.is_paired:
            return Limits()
        if most is None or (limits.max_concurrent or math.inf) <= most:
            return limits
        return limits._replace(max_concurrent=most, concurrency_rule="max_requests")

    @property
    def is_configured(self) -> bool:
        return self._configured.any or self.adaptive is not None

    @property
    def has_limit(self) -> bool:
        """Two nodes that held the halves of different requests would wait for each other."""
        engine = self._engine
        return (self.is_configured or engine.max_requests is not None) and not engine.is_paired

    def limit_tenants(self, is_any_limited: bool) -> None:
        self._configured = self._configured._replace(limits_a_tenant=is_any_limited)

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
            self._running.charge_all()
            for ticket in self._strangers.passed_long_enough(now, self._served_known_at):
                self._queue.promote(ticket)
            if (adaptive := self.adaptive) is not None:
                adaptive.tick(now)
                for ticket in adaptive.overdue(now):
                    if (rule := adaptive.too_late(ticket, now, is_its_turn=False)) is not None:
                        self._refuse(ticket, rule, now)
            for ticket in [one for one in self._prefilled if now - one.since >= PREFILLED_WAIT_S]:
                self._stop_holding(ticket, now)
            while self._configured.refuses_starved and (oldest := next(iter(self._queue), None)):
                if oldest.since >= min(now - STARVED_S, self._served_until):
                    break
                self._refuse(oldest, Rule("starved", now - oldest.since, STARVED_S), now)
            self._publish()

    def refuse_waiting(self, refusal: Refusal) -> None:
        with self._lock:
            for ticket in list(self._queue):
                self._take_out(ticket, self._now())
                ticket.state = refusal
                ticket.wake()
            self._publish()

    def knows(self, credential: int | None) -> bool:
        """Whether the app has accepted that caller."""
        return self._strangers.knows(credential)

    def note_answer(self, credential: int | None, *, is_accepted: bool | None) -> None:
        if is_accepted is not None:
            with self._lock:
                for ticket in self._strangers.note_answer(credential, is_accepted=is_accepted):
                    self._queue.promote(ticket)

    def held_by(self, ticket: Ticket) -> Rule | None:
        """For a ticket that waits."""
        with self._lock:
            return self._tenant_limit(ticket) or self._held_by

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
            return self.adaptive.room(self._now()) if self.adaptive and self.has_limit else None

    def describe(self) -> dict[str, Any]:
        """`admission` in `/pulse/state`."""
        with self._lock:
            adaptive, room = self.adaptive, self.adaptive_room()
            return {
                "mode": "fixed" if adaptive is None else "adaptive",
                "signal": adaptive and adaptive.signal.source,
                "reserved_slots": None if room is None else room.reserved_slots,
                "prediction_error_ratio": adaptive and adaptive.predictions.median_error,
            }

    def retry_after_s(self, ticket: Ticket | None = None) -> int:
        """The time to serve those who would be before that waiting request, and one more. With no
        ticket it is the whole queue's."""
        (active, ahead, _), now, share, seconds = self.demand(), self._now(), None, None
        if ticket is not None and (limit := self._tenant_limit(ticket)) is not None:
            share = ticket.request.policy.share.number
            active, ahead = int(limit.value), self._queue.count_of(share) - 1
        elif ticket is not None:
            backlog = self._queue.ahead_of(ticket)
            ahead = backlog.requests + self._peers.demand().queued
            if self.adaptive and not (self._held_by and self._held_by.rule.startswith("max_")):
                seconds = self.adaptive.retry_after_s(ticket, backlog, now)
        if seconds is None:
            with self._lock:
                seconds = (ahead + 1) * self._running.service_s(share, now) / max(active, 1)
        return min(max(math.ceil(round(seconds, 6)), 1), MAX_RETRY_AFTER_S)

    def _decide(
        self, request: RequestDescription, wake: Callable[[], object], now: float
    ) -> Ticket:
        queue, adaptive = self._queue, self.adaptive
        self._judge_strangers()
        # Its caller is still here, and reads the decision from the ticket.
        ticket = Ticket(request, _do_nothing, "waiting", now)
        queue.choose_share(ticket)
        self._strangers.arrive(ticket)
        is_believed = self._strangers.believes(ticket)
        self._sizes.estimate(ticket, self._engine.context_tokens, is_believed=is_believed)
        outputs = ticket.all_output_tokens
        ticket.cost = self._sizes.believable_tokens(ticket) + OUTPUT_WEIGHT * outputs
        queue.add(ticket)
        if request.is_prefilled:
            self._prefilled[ticket] = None
        self._publish_tenant(ticket)
        ahead = queue.ahead_of(ticket) if len(queue) > 1 else Backlog()
        if adaptive is not None and (rule := adaptive.arrive(ticket, ahead, now)) is not None:
            self._refuse(ticket, rule, now)
            return ticket
        self._admit_waiting(now)
        if ticket.state == "waiting":
            peers = self._peers.demand()
            ticket.ahead = self._active + peers.active + peers.queued + ahead.requests
            ticket.held_by = self._tenant_limit(ticket)
            self._push_out_excess(now, arrival=ticket)
        ticket.wake = wake
        return ticket

    def _admit_waiting(self, now: float) -> None:
        limits, adaptive = self.limits, self.adaptive
        self._judge_strangers()
        while (ticket := self._queue.first(self._is_capped)) is not None:
            occupancy = self._occupancy(limits, ticket)
            choice: Ticket | Rule | None = policy.find_shortage(limits, occupancy)
            if choice is None and adaptive is not None:
                choice = adaptive.choose(ticket, self._is_capped, occupancy.peers.earlier, now)
            if isinstance(choice, Rule):
                self._held_by = choice
                self._pacer = KvPacer() if choice.rule == "max_kv_usage" else self._pacer
                return
            ticket = choice or ticket
            if adaptive is not None and (rule := adaptive.too_late(ticket, now, is_its_turn=True)):
                self._refuse(ticket, rule, now)
                continue
            if self._pacer is not None and self._active:
                size = policy.kv_release_size(limits, occupancy)
                if not self._pacer.take(now, self._engine.load_reports, size):
                    return
            self._admit(ticket, now)

    def _stop_holding(self, ticket: Ticket, now: float) -> None:
        """It can wait in the engine, unless a limit of the operator's forbids that."""
        limits = self.limits
        if self._is_capped(ticket) or policy.find_shortage(limits, self._occupancy(limits, ticket)):
            self._refuse(ticket, Rule("prefill_lease", now - ticket.since, PREFILLED_WAIT_S), now)
        else:
            self._admit(ticket, now)

    def _judge_strangers(self) -> None:
        for ticket in list(self._on_trial):
            if (is_accepted := ticket.request.progress.is_accepted()) is not None:
                del self._on_trial[ticket]
                self.note_answer(ticket.request.credential, is_accepted=is_accepted)

    def _push_out_excess(self, now: float, arrival: Ticket | None = None) -> None:
        """Of all the workers' queues, the least deserving goes. Its own worker refuses it."""
        most, strangers = self._configured.max_queue, self._strangers.waiting
        while self._queue and (excess := self.demand().queued - most) > 0:
            last, ticket = self._queue.last()
            if strangers and ticket not in strangers:
                ticket = next(reversed(strangers))
            elif self._strangers.believes(ticket):
                theirs = [ends.last for ends in self._peers.queue_ends() if ends.last is not None]
                # A worker that is slow to do so must not let the queue grow.
                is_theirs = any(other.deserves_less(last) for other in theirs)
                if is_theirs and (arrival is None or excess <= len(theirs)):
                    return
            full = Rule("max_queue", most + excess - 1, most)
            self._refuse(ticket, full if most else self.held_by(ticket) or full, now)

    def _is_capped(self, ticket: Ticket) -> bool:
        return self._tenant_limit(ticket) is not None

    def _tenant_limit(self, ticket: Ticket) -> Rule | None:
        number, _, _, limit = ticket.request.policy.share
        if limit is None:
            return None
        since = self._queue.oldest_of(number) if self._peers.exist else None
        taken = self._peers.taken_by_tenant(number, since or ticket.since)
        taken += self._running.by_share[number]
        return Rule("tenant_max_concurrent", taken, limit) if taken >= limit else None

    def _admit(self, ticket: Ticket, now: float) -> None:
        self._active += 1
        self._served_until = max(self._served_until, ticket.since)
        self._running.add(ticket)
        self._take_out(ticket, now, is_admitted=True)
        if self.knows(ticket.request.credential):
            self._served_known_at = now
        else:
            self._on_trial[ticket] = None
        ticket.state, ticket.since = "admitted", now
        ticket.wake()

    def _refuse(self, ticket: Ticket, rule: Rule, now: float) -> None:
        held_by = self.held_by(ticket)
        figures = rule.value, rule.limit, self.retry_after_s(ticket)
        ticket.refused = Refused(rule.rule, *figures, None if held_by == rule else held_by)
        self._take_out(ticket, now)
        is_kv = held_by is not None and held_by.rule == "max_kv_usage"
        ticket.state = "kv_pressure" if is_kv else "overloaded"
        ticket.wake()

    def _take_out(self, ticket: Ticket, now: float, *, is_admitted: bool = False) -> None:
        ticket.held_by = ticket.held_by or self._held_by
        self._queue.remove(ticket)
        self._strangers.leave(ticket)
        self._prefilled.pop(ticket, None)
        self._publish_tenant(ticket)
        if not self._queue:
            self._pacer = self._held_by = None
        if self.adaptive is not None:
            is_known = self.knows(ticket.request.credential)
            self.adaptive.stop_waiting(ticket, now, is_admitted=is_admitted, is_known=is_known)

    def _finish(self, ticket: Ticket, now: float, *, served: bool) -> None:
        if self.adaptive is not None:
            self.adaptive.leave(ticket, now, served=served)
        self._on_trial.pop(ticket, None)
        request = ticket.request
        self.note_answer(request.credential, is_accepted=request.progress.is_accepted())
        self._running.remove(ticket, now, served=served)
        self._publish_tenant(ticket)
        if self._pacer is not None:
            self._pacer.allow_one_more()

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
        # Its count is published with no limit too, since `tenants_file` can bring one.
        if self._peers.exist:
            waiting_since = None if limit is None else self._queue.oldest_of(number)
            self._peers.publish_tenant(number, self._running.by_share[number], waiting_since)


_NO_QUEUE = QueueEnds()


def _do_nothing() -> None:
    pass
