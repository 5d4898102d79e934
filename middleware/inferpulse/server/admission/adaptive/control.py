"""Answers the gate: which request goes next, and which is too late. Called under the lock."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from inferpulse.schema.admission import Rule
from inferpulse.server.admission.adaptive import policy
from inferpulse.server.admission.adaptive.deadlines import Deadlines
from inferpulse.server.admission.adaptive.load_snapshot import (
    AT_RISK_S,
    Band,
    LoadSnapshot,
    Need,
)
from inferpulse.server.admission.adaptive.outlook import Outlook
from inferpulse.server.admission.adaptive.prediction import Predictions, engine_s
from inferpulse.server.admission.adaptive.signal import QUEUED_STEPS, EngineFacts
from inferpulse.server.admission.queue import MAX_LISTED, Backlog, FairQueue
from inferpulse.server.admission.request_policy import BANDS, NORMAL
from inferpulse.server.admission.sizes import SizeEstimates
from inferpulse.server.admission.ticket import Ticket

# The rules that pace a worse priority let others pass the request that they hold, and hold it for
# no longer than this.
LONGEST_HOLD_S = 20.0
_PACING_RULES = ("long_prompt", "kept_token_time", "kept_cache")
_PASSING = 16
# With this share of its time gone, a request is no longer held for the sake of others.
LAST_CHANCE = 0.6
# A forecast refuses a request at this many times its target; at the second figure, once requests
# are missing theirs.
CLEARLY_LATE, LATE = 3.0, 1.25
# Until then it takes a queue of this length, over which the errors of single estimates even out.
_LONG_QUEUE = 8


class Room(NamedTuple):
    free_requests: int
    # Of the slots, with those that are kept for better priorities.
    usage_ratio: float
    reserved_slots: int


Method = TypeVar("Method", bound=Callable[..., Any])


def _fails_open(answer: object = None) -> Callable[[Method], Method]:
    """After an error of ours the state cannot be trusted, so from then on the method gives that
    answer, which holds no request back."""

    def guard(method: Method) -> Method:
        @functools.wraps(method)
        def guarded(self: "AdaptiveControl", *args: Any, **kwargs: Any) -> Any:
            try:
                return answer if self._has_failed else method(self, *args, **kwargs)
            except Exception as error:
                self._has_failed, self.signal.source = True, "lost"
                self._on_error("admission", error)
                return answer

        return cast(Method, guarded)

    return guard


class AdaptiveControl:
    def __init__(
        self,
        engine: EngineFacts,
        peer_bands: Callable[[], list[Sequence[Band]]],
        sizes: SizeEstimates,
        queue: FairQueue,
        on_error: Callable[[str, Exception], None],
    ) -> None:
        self._on_error, self._has_failed = on_error, False
        self._queue = queue
        self._deadlines = Deadlines()
        self.predictions = Predictions(self._deadlines)
        self._outlook = Outlook(engine, peer_bands, sizes, queue, self.predictions.learn)
        self.signal = self._outlook.signal
        # When a rule that paces first held each request.
        self._paced_since: dict[Ticket, float] = {}

    @_fails_open()
    def arrive(self, ticket: Ticket, ahead: Backlog, now: float) -> Rule | None:
        """Predicts its first token. Returns a rule if that would be too late to be of use."""
        outlook, request = self._outlook, ticket.request
        need, snapshot = outlook.arrive(ticket, now), outlook.look(now)
        if (target := request.policy.targets.first_token_s) is not None:
            self._deadlines.add(ticket, request.received_at + target - outlook.alone_s(need.time))
            if ahead.first and not ticket.is_behind_all:
                snapshot = outlook.note_backlog(ticket.band, ahead, target, now)
        if ahead.first and self._is_overloaded(ticket, snapshot):
            ahead = self._without_dearer(ahead, ticket, snapshot)
        if (forecast := self.predictions.forecast(ticket, need, ahead, outlook, now)) is None:
            return None
        passed_s = now - request.received_at
        ticket.predicted_ttft_s = passed_s + self.predictions.remember(ticket, forecast)
        if target is None or not (ahead.first and need.time.is_seen):
            return None
        if not all(t.is_output_learnt and outlook.prompt_times[t].is_seen for t in ahead.first):
            return None
        margin = CLEARLY_LATE if ahead.requests >= _LONG_QUEUE else math.inf
        margin = LATE if snapshot.bands[ticket.band].is_missing else margin
        # What was learnt of waits may only lower the figure: a refusal could never correct it.
        is_late = min(ticket.predicted_ttft_s, passed_s + forecast.seconds) > margin * target
        return Rule("first_token_target", ticket.predicted_ttft_s, target) if is_late else None

    @_fails_open()
    def choose(
        self, first: Ticket, is_capped: Callable[[Ticket], bool], earlier: int, now: float
    ) -> Ticket | Rule | None:
        """The request to release, if not `first`, or else the rule that holds them all. `earlier`
        workers have a better request, and a slot is left for each."""
        snapshot = self._outlook.look(now)
        if self.signal.source == "lost":
            return None
        if earlier and self._outlook.engine.shared:
            foreign = snapshot.resources.foreign + earlier
            snapshot = snapshot._replace(resources=snapshot.resources._replace(foreign=foreign))
        urgent = self._deadlines.most_urgent(now)
        if urgent is not None and not is_capped(urgent) and self._may_go_first(urgent, first, now):
            first = urgent
        elif self._is_overloaded(first, snapshot):
            line = self._queue.line_of(first, MAX_LISTED)
            first = min(line, key=lambda one: self._outlook.cost_s(one, snapshot))
        if (rule := self._reason_to_hold(first, snapshot, now)) is None:
            return first
        for other in self._could_pass(first, rule, snapshot):
            if not is_capped(other) and self._reason_to_hold(other, snapshot, now) is None:
                return other
        return rule

    @_fails_open()
    def too_late(self, ticket: Ticket, now: float, *, is_its_turn: bool) -> Rule | None:
        """For a waiting request that cannot meet its target, and is in the way of those that can.
        One that others keep waiting is told so in the end, too."""
        outlook, target = self._outlook, ticket.request.policy.targets.first_token_s
        snapshot, seconds = outlook.look(now), now - ticket.request.received_at
        if target is None or self.signal.source == "lost":
            return None
        time, is_missing = outlook.prompt_times[ticket], snapshot.bands[ticket.band].is_missing
        is_busy = is_missing and snapshot.total.blocking_s > target / 2
        if is_busy or self._deadlines.any_can_make_it(now, besides=ticket):
            if is_missing and time.is_seen:
                seconds += engine_s(time, outlook.admitted.step_s, snapshot)
            is_late = seconds > target
        else:
            is_stuck = not is_its_turn and snapshot.total.waiting > 1
            is_late = is_stuck and seconds > CLEARLY_LATE * target
        return Rule("first_token_target", seconds, target) if is_late else None

    @_fails_open(())
    def overdue(self, now: float) -> list[Ticket]:
        """The waiting requests that could not meet their targets even on an idle engine."""
        return [ticket for ticket, latest in self._deadlines.latest.items() if now > latest]

    @_fails_open()
    def stop_waiting(
        self, ticket: Ticket, now: float, *, is_admitted: bool, is_known: bool
    ) -> None:
        """`is_known` says that the app has accepted its caller before."""
        self._outlook.stop_waiting(ticket, is_admitted=is_admitted)
        self._paced_since.pop(ticket, None)
        latest = self._deadlines.latest.pop(ticket, math.inf)
        if not is_admitted:
            self.predictions.forget(ticket)
            if is_known and ticket.since < latest < now:
                self._outlook.traffic[ticket.band].note_miss(now)

    @_fails_open()
    def leave(self, ticket: Ticket, now: float, *, served: bool) -> None:
        self._outlook.leave(ticket, now, served=served)
        self.predictions.forget(ticket)

    @_fails_open()
    def tick(self, now: float) -> None:
        self._outlook.tick(now)

    @_fails_open([Band() for _ in BANDS])
    def own_bands(self, now: float) -> Sequence[Band]:
        self._outlook.look(now)
        return self._outlook.admitted.bands

    @_fails_open()
    def room(self, now: float) -> Room | None:
        """For the priority that a request has by default. `None` while no limit is known."""
        snapshot = self._outlook.look(now)
        if (slots := snapshot.resources.slots) == math.inf:
            return None
        free = snapshot.free_slots - policy.reserve_for(NORMAL, snapshot).slots
        if any(band.waiting for band in snapshot.bands[: NORMAL + 1]):
            free = 0
        worst = max((n for n, band in enumerate(snapshot.bands) if band.arrival_rate), default=0)
        reserved = min(policy.reserve_for(worst, snapshot).slots, slots)
        return Room(max(round(free), 0), min(max(1 - free / slots, 0), 1), round(reserved))

    @_fails_open()
    def retry_after_s(self, ticket: Ticket, ahead: Backlog, now: float) -> float | None:
        """When a request like it would meet its target, or with none would not have to wait."""
        outlook, target = self._outlook, ticket.request.policy.targets.first_token_s
        need = outlook.need(ticket, outlook.look(now))
        if (forecast := self.predictions.forecast(ticket, need, ahead, outlook, now)) is None:
            return None
        return self.predictions.corrected_s(forecast) - max(target or 0, outlook.alone_s(need.time))

    def engine_changed(self) -> None:
        self._outlook.changed()

    def _is_overloaded(self, ticket: Ticket, snapshot: LoadSnapshot) -> bool:
        """Then its tenant's cheapest requests go first, which meets the most targets. They pass no
        other tenant's, so none gains by sending small ones."""
        return ticket in self._deadlines.latest and snapshot.bands[ticket.band].is_missing

    def _without_dearer(self, ahead: Backlog, ticket: Ticket, snapshot: LoadSnapshot) -> Backlog:
        cost_s = functools.partial(self._outlook.cost_s, snapshot=snapshot)
        own_s, share = cost_s(ticket), ticket.inner_share
        before = [one for one in ahead.first if one.inner_share != share or cost_s(one) <= own_s]
        return Backlog(ahead.requests - len(ahead.first) + len(before), before)

    def _may_go_first(self, urgent: Ticket, first: Ticket, now: float) -> bool:
        """While the order of arrival meets all targets, our own order must cost nobody theirs.
        After that, it may pass a request that has the time to wait until it has ended."""
        snapshot = self._outlook.look(now)
        if urgent is first or urgent.is_behind_all:
            return False
        if not snapshot.total.is_at_risk:
            return True
        is_own = urgent.inner_share == first.inner_share
        if is_own or now > self._deadlines.latest[urgent] or first not in self._deadlines.latest:
            return False
        ends_at = now + self._outlook.need(urgent, snapshot).holding_s
        return not self._deadlines.has_used(first, LAST_CHANCE, ends_at)

    def _reason_to_hold(self, ticket: Ticket, snapshot: LoadSnapshot, now: float) -> Rule | None:
        outlook = self._outlook
        need = outlook.need(ticket, snapshot)
        if (rule := policy.engine_is_full(need, snapshot)) is not None:
            return rule
        better = snapshot.bands[: need.band]
        may_overrun = now >= outlook.overrun_at + min(outlook.overrun_gap_s, LONGEST_HOLD_S)
        may_overrun |= all(one.missed_ago_s >= AT_RISK_S for one in better)
        # One that has a target of its own is not made to miss it for a chance that another will.
        if not (is_urgent := self._deadlines.has_used(ticket, LAST_CHANCE, now)):
            rule = policy.takes_kept_room(need, snapshot)
        if not is_urgent or any(one.is_at_risk for one in better):
            rule = rule or policy.delays_others(need, snapshot, may_overrun=may_overrun)
        if rule is None and better:
            rule = self._evicts_kept_prefix(ticket, need, snapshot, is_urgent=is_urgent)
        if rule is not None and rule.rule in _PACING_RULES:
            return (
                rule if now - self._paced_since.setdefault(ticket, now) < LONGEST_HOLD_S else None
            )
        return rule

    def _evicts_kept_prefix(
        self, ticket: Ticket, need: Need, snapshot: LoadSnapshot, *, is_urgent: bool
    ) -> Rule | None:
        admitted, is_idle = self._outlook.admitted, not snapshot.total.sequences
        own = ticket.prompt_tokens * (1 - ticket.matched) + ticket.all_output_tokens
        due = admitted.unwritten_tokens()
        # A turn may come just after a prompt like this one has begun.
        behind_s = need.time.blocking_s + QUEUED_STEPS * admitted.step_s
        spare = self._outlook.prefixes.spare_tokens(
            ticket.band, own + due, behind_s, is_idle=is_idle, is_urgent=is_urgent
        )
        return Rule("kept_cache", own, max(spare - due, 0)) if own + due > spare else None

    def _could_pass(self, first: Ticket, rule: Rule, snapshot: LoadSnapshot) -> list[Ticket]:
        if rule.rule in _PACING_RULES:
            return self._queue.after(first, _PASSING)
        if "kv" in rule.rule and self._is_overloaded(first, snapshot):
            # What is kept for the streams to grow into is free until they have.
            others = (one for one in self._queue.after(first, _PASSING) if one.band > first.band)
            spare_s = (self._deadlines.latest[first] - first.since) * LAST_CHANCE
            return [one for one in others if self._outlook.need(one, snapshot).holding_s < spare_s]
        return self._queue.better_strangers(first) if rule.rule.startswith("kept") else []
