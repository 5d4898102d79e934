"""Keeps adaptive admission's state, and answers the gate from it. Called under the lock."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from inferpulse.schema.step_model import FittedModel
from inferpulse.server.admission.adaptive import policy
from inferpulse.server.admission.adaptive.admitted import AdmittedRequests
from inferpulse.server.admission.adaptive.demand import RecentDemand
from inferpulse.server.admission.adaptive.load_snapshot import (
    Band,
    LoadSnapshot,
    Need,
    combine_bands,
)
from inferpulse.server.admission.adaptive.prediction import (
    PredictionError,
    RecentMedian,
    Turnover,
    prefill_backlog_s,
)
from inferpulse.server.admission.adaptive.signal import EngineFacts, Signal
from inferpulse.server.admission.adaptive.step_times import StepTimes
from inferpulse.server.admission.queue import Backlog
from inferpulse.server.admission.request_policy import BANDS, NORMAL
from inferpulse.server.admission.ticket import Ticket

# The share of time in which a prompt that cannot be cut may put a better priority off target.
OVERRUN_SHARE = 0.02
# The rest of the target is for the better request's own work.
_OVERRUN_FROM = 0.8
# From release until the engine has a request. Slots that will free within it are taken as free.
_HANDOVER_S = 0.03
# Past requests may have been shorter, so no more are counted than are due to end within this.
_NEARLY_DONE_S = 1.0
# The step that is running, on average half of it, and the one that has been scheduled.
_STEPS_BEFORE = 1.5
# A request with nobody before it is refused only if it would miss its target by this much.
_CLEARLY_LATE = 1.25
_KV_TIGHT = 0.6
# The share of its time to wait in which smaller requests may pass one that has no KV room.
_PASSED_SHARE = 0.75


class Room(NamedTuple):
    free_requests: int
    # Of the slots, with those that are kept for better priorities.
    usage_ratio: float
    reserved_slots: int


class _Forecast(NamedTuple):
    """As it was made, before any correction."""

    wait_s: float
    engine_s: float
    # Its time on an engine that has nothing else to do.
    alone_s: float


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
        models: Callable[[], list[FittedModel]],
        peer_bands: Callable[[], list[Sequence[Band]]],
        highest_band: int,
        on_error: Callable[[str, Exception], None],
    ) -> None:
        self._on_error, self._has_failed = on_error, False
        self.error = PredictionError()
        self._engine = engine
        self._peer_bands = peer_bands
        self._highest_band = highest_band
        self._times = StepTimes(models)
        self._admitted = AdmittedRequests(self._times, self._note_first_token)
        self.signal = Signal(engine, self._admitted)
        self._demand = [RecentDemand() for _ in BANDS]
        self._forecasts: dict[Ticket, _Forecast] = {}
        # When each waiting request that has a target must be released.
        self._deadlines: dict[Ticket, float] = {}
        # What waits turn out to be over their forecast, by tenant, and what the engine adds.
        self._wait_ratios: defaultdict[int, RecentMedian] = defaultdict(lambda: RecentMedian(1))
        self._overhead_s = RecentMedian(0, 31)
        self._turnovers: dict[int, Turnover] = {}
        self._turnovers_of: object = None
        self._overrun_from = self._ticked_at = -math.inf
        self._snapshot: LoadSnapshot | None = None
        self._snapshot_at = -math.inf
        self._kv_usage = 0.0

    @_fails_open(True)
    def arrive(self, ticket: Ticket, ahead: Backlog, now: float) -> bool:
        """Predicts its first token. Returns false if that would be too late to be of use."""
        self._demand[ticket.band].arrive(ticket, now)
        self._admitted.bands[ticket.band].waiting += ticket.request.choices
        self._snapshot = None
        snapshot = self._look(now)
        if not self._can_predict(ticket):
            return True
        need = self._need(ticket, snapshot)
        must_wait = ahead.requests >= 0.5 or policy.reason_to_hold(need, snapshot) is not None
        forecast = self._forecast(ticket, need, ahead if must_wait else None, snapshot, now)
        self._forecasts[ticket] = forecast
        wait_s = forecast.wait_s * self._wait_ratios[ticket.inner_share].value
        passed_s, overhead_s = now - ticket.request.received_at, self._overhead_s.value
        predicted_s = ticket.predicted_ttft_s = (
            passed_s + wait_s + max(forecast.engine_s + overhead_s, 0)
        )
        ticket.retry_after_s = wait_s
        if (target := ticket.request.policy.targets.first_token_s) is None:
            return True
        ticket.retry_after_s = min(predicted_s - target, predicted_s - forecast.alone_s)
        if must_wait:
            self._deadlines[ticket] = ticket.request.received_at + target - forecast.alone_s
            return predicted_s <= target * (1 if ahead.requests >= 0.5 else _CLEARLY_LATE)
        # A retry cannot help a request that is too large for its target even alone.
        return predicted_s <= _CLEARLY_LATE * target or forecast.alone_s + passed_s > target

    @_fails_open()
    def reason_to_hold(self, ticket: Ticket, earlier: int, now: float) -> policy.Hold | None:
        """`earlier` workers have a better request, and a slot is left for each."""
        snapshot = self._look(now)
        if self.signal.source == "lost":
            return None
        need = self._need(ticket, snapshot)
        if earlier and self._engine.shared:
            need = need._replace(sequences=need.sequences + earlier)
        return policy.reason_to_hold(need, snapshot)

    @_fails_open(False)
    def would_be_late(self, ticket: Ticket, now: float, *, others_wait: bool) -> bool:
        """Whether it would now only take the place of a request that can still make it."""
        deadline = self._deadlines.get(ticket)
        if deadline is None or not others_wait or self.signal.source != "scheduler":
            return False
        backlog_s = prefill_backlog_s(self._admitted, self._times, 0, now)
        return now + backlog_s + self._overhead_s.value > deadline

    @_fails_open(False)
    def has_time_to_spare(self, ticket: Ticket, now: float) -> bool:
        """Whether others may pass it. False with no deadline, since the passing would never end."""
        deadline = self._deadlines.get(ticket, ticket.since)
        return now - ticket.since < _PASSED_SHARE * (deadline - ticket.since)

    @_fails_open(())
    def too_late(self, now: float) -> list[Ticket]:
        """The waiting requests that can no longer meet their targets."""
        if self.signal.source == "lost":
            return []
        return [ticket for ticket, deadline in self._deadlines.items() if now > deadline]

    @_fails_open()
    def stop_waiting(self, ticket: Ticket, now: float, *, is_admitted: bool) -> None:
        self._admitted.bands[ticket.band].waiting -= ticket.request.choices
        self._deadlines.pop(ticket, None)
        forecast, waited_s = self._forecasts.pop(ticket, None), now - ticket.since
        if forecast is not None and forecast.wait_s > 0 and waited_s > 0:
            # One that gave up would have waited longer still, so it can only raise the ratio.
            ratios = self._wait_ratios[ticket.inner_share]
            if is_admitted or waited_s > forecast.wait_s * ratios.value:
                ratios.add(min(max(waited_s / forecast.wait_s, 0.25), 16))
        elif forecast is not None and not is_admitted:
            # Otherwise a ratio that refuses everybody would never be corrected.
            ratios = self._wait_ratios[ticket.inner_share]
            ratios.value = min(ratios.value, 1 + 0.98 * (ratios.value - 1))
        if is_admitted:
            self._release(ticket, forecast, now)
        self._snapshot = None

    @_fails_open()
    def leave(self, ticket: Ticket, now: float, *, served: bool) -> None:
        self._admitted.remove(ticket)
        self._forecasts.pop(ticket, None)
        if served and (first_at := ticket.request.progress.first_token_at()) is not None:
            # Its prefill, but no wait inside the server.
            prefill_s = min(
                first_at - ticket.since, self.signal.first_tokens.usual_s(ticket.uncached_tokens)
            )
            self._demand[ticket.band].note_holding(now - first_at + prefill_s)
        self._snapshot = None

    @_fails_open()
    def tick(self, now: float) -> None:
        self._times.refresh(self._engine.chunking)
        self._snapshot = None
        self._look(now)
        elapsed, self._ticked_at = min(now - self._ticked_at, 1), now
        for demand, band in zip(self._demand, self._admitted.bands, strict=True):
            demand.sample(band.sequences + band.waiting, elapsed, now)

    @_fails_open([Band() for _ in BANDS])
    def own_bands(self, now: float) -> Sequence[Band]:
        self._look(now)
        return self._admitted.bands

    @_fails_open()
    def room(self, now: float) -> Room | None:
        """For the priority that a request has by default. `None` while no limit is known."""
        snapshot = self._look(now)
        if (slots := snapshot.resources.slots) is None:
            return None
        free, _ = policy.free_room(NORMAL, snapshot)
        if any(band.waiting for band in snapshot.bands[: NORMAL + 1]):
            free = 0
        reserved = policy.reserve_for(BANDS[-1], snapshot).slots
        return Room(max(round(free), 0), min(max(1 - free / slots, 0), 1), round(reserved))

    def engine_changed(self) -> None:
        self._snapshot = None

    def _look(self, now: float) -> LoadSnapshot:
        if self._snapshot is not None and now == self._snapshot_at:
            return self._snapshot
        admitted, signal, has_engine = self._admitted, self.signal, self.signal.has_engine
        admitted.refresh(now, has_engine=has_engine, is_kv_tight=self._kv_usage > _KV_TIGHT)
        signal.update(now, has_engine)
        worse_running, token_s = 0.0, admitted.usual_token_s()
        for demand, band in zip(reversed(self._demand), reversed(admitted.bands), strict=True):
            band.demand = demand.mean(now, worse_running, token_s)
            worse_running += band.sequences
            band.demand_tokens = band.demand * demand.tokens
            band.first_token_target = demand.first_token_target(now)
        bands: Sequence[Band] = admitted.bands
        if self._engine.shared and (theirs := self._peer_bands()):
            bands = combine_bands([bands, *theirs])
        sequences = waiting = ending_per_s = 0.0
        for demand, band in zip(self._demand, bands, strict=True):
            sequences, waiting = sequences + band.sequences, waiting + band.waiting
            ending_per_s += band.sequences / demand.holding_s if demand.holding_s else 0
        step_tokens = self._times.step_tokens * self._times.ranks
        resources = signal.resources(now, sequences, step_tokens, has_queue=waiting > 0)
        if signal.source == "scheduler" and resources.slots:
            nearly_done = admitted.count_ending_within(_NEARLY_DONE_S)
            ending_soon = min(ending_per_s * _HANDOVER_S, nearly_done, resources.slots / 2) // 1
            resources = resources._replace(slots=resources.slots + ending_soon)
        self._snapshot = LoadSnapshot(
            resources, bands, self._highest_band, now >= self._overrun_from
        )
        self._snapshot_at, self._kv_usage = now, resources.kv_usage
        return self._snapshot

    def _need(self, ticket: Ticket, snapshot: LoadSnapshot) -> Need:
        times, tokens, choices = self._times, ticket.uncached_tokens, ticket.request.choices
        if self.signal.source != "scheduler":
            return Need(ticket.band, choices, ticket.prompt_tokens)
        prefill_s = times.prefill_s(tokens, ticket.prompt_tokens - tokens)
        sequences, context = float(choices), ticket.prompt_tokens
        for band in snapshot.bands:
            sequences, context = sequences + band.sequences, context + band.context
        step_s = times.step_s(sequences, context)
        outputs = ticket.output_tokens if ticket.is_output_learnt else ticket.request.max_tokens
        holding_s = prefill_s + outputs * step_s if outputs and step_s else math.inf
        times_s = prefill_s, times.blocking_s(tokens, prefill_s), step_s, holding_s
        return Need(ticket.band, choices, tokens + self._admitted.growth_of(ticket), *times_s)

    def _can_predict(self, ticket: Ticket) -> bool:
        if self.signal.source == "scheduler" and self._times.is_known:
            return self._times.covers(ticket.uncached_tokens)
        return self.signal.source != "lost" and bool(self.signal.first_tokens)

    def _forecast(
        self, ticket: Ticket, need: Need, ahead: Backlog | None, snapshot: LoadSnapshot, now: float
    ) -> _Forecast:
        """`ahead` is `None` if it can start at once."""
        times, admitted, wait_s = self._times, self._admitted, 0.0
        if ahead is not None:
            wait_s = self._wait_for_room(ticket, need, ahead, snapshot)
        if not (self.signal.source == "scheduler" and times.is_known):
            usual_s = self.signal.first_tokens.usual_s(ticket.uncached_tokens)
            return _Forecast(wait_s, usual_s, usual_s)
        steps = times.steps_for(ticket.uncached_tokens)
        is_busy = any(band.sequences for band in snapshot.bands)
        engine_s = need.prefill_s + (steps + _STEPS_BEFORE * is_busy) * need.step_s
        backlog_s = prefill_backlog_s(admitted, times, need.step_s, now)
        backlog_s += sum(band.blocking_s for band in snapshot.bands)
        backlog_s -= sum(band.blocking_s for band in admitted.bands)  # which leaves the peers'
        if ahead is not None:
            # The prompts before it run while it waits, and what is left of them comes after.
            each = ahead.uncached_tokens / max(ahead.requests, 1)
            ahead_s = ahead.requests * times.blocking_s(each, times.prefill_s(each))
            ahead_s += ahead.uncached_tokens / times.step_tokens / times.ranks * need.step_s
            in_engine_s = min(backlog_s, backlog_s + ahead_s - wait_s)
            wait_s, backlog_s = max(wait_s, ahead_s), max(in_engine_s, 0)
        alone_s = need.prefill_s + steps * times.step_s(1, 0)
        return _Forecast(wait_s, engine_s + backlog_s, alone_s)

    def _wait_for_room(
        self, ticket: Ticket, need: Need, ahead: Backlog, snapshot: LoadSnapshot
    ) -> float:
        admitted, own = self._admitted, self._admitted.bands
        if self._turnovers_of is not admitted.endings:
            self._turnovers, self._turnovers_of = {}, admitted.endings
        if (turnover := self._turnovers.get(need.band)) is None:
            turnover = self._turnovers[need.band] = Turnover(admitted.endings, need.band)
        reserve_share = policy.reserve_share(need, snapshot)
        free_slots, free_tokens = policy.free_room(need.band, snapshot, reserve_share)
        slots = ahead.sequences + need.sequences - free_slots - 0.5
        tokens = ahead.kv_tokens + need.kv_tokens - free_tokens
        if snapshot.bands is not own:
            # The other workers' requests wait too, and their endings are taken to be like ours.
            bands = list(zip(snapshot.bands, own, strict=True))
            waiting = sum(all_.waiting - ours.waiting for all_, ours in bands[: need.band + 1])
            share = max(sum(ours.sequences for ours in own), 1) / max(
                sum(b.sequences for b, _ in bands), 1
            )
            slots, tokens = (
                (slots + waiting) * share,
                (tokens + waiting * need.kv_tokens) * share,
            )
        token_s = admitted.usual_token_s()
        holding_s = self._demand[need.band].holding_s or ticket.output_tokens * token_s
        return turnover.wait_s(slots, tokens, token_s, holding_s)

    def _release(self, ticket: Ticket, forecast: _Forecast | None, now: float) -> None:
        snapshot = self._snapshot or self._look(now)
        if forecast is not None:
            # One that waited met another engine than was forecast, so it teaches no overhead.
            self._forecasts[ticket] = forecast._replace(wait_s=now - ticket.since)
        self._admitted.add(ticket)
        target_s = policy.first_token_limit(ticket.band, snapshot) / policy.BLOCKING_SHARE
        overrun_s = self._admitted.starting[ticket].blocking_s - _OVERRUN_FROM * target_s
        if overrun_s > 0 and self._times.covers(ticket.uncached_tokens):
            self._overrun_from = now + overrun_s / OVERRUN_SHARE

    def _note_first_token(self, ticket: Ticket, at: float) -> None:
        self.signal.first_tokens.add(ticket.uncached_tokens, at - ticket.since)
        if (forecast := self._forecasts.pop(ticket, None)) is None:
            return
        self.error.add(ticket.predicted_ttft_s or 0, at - ticket.request.received_at)
        if not forecast.wait_s and self.signal.source == "scheduler" and self._times.is_known:
            self._overhead_s.add(at - ticket.since - forecast.engine_s)
