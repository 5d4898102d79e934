"""Predicts a request's first token, and learns from how the predictions turn out."""

import heapq
import math
import statistics
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from inferpulse.server.admission.adaptive import policy
from inferpulse.server.admission.adaptive.deadlines import Deadlines
from inferpulse.server.admission.adaptive.load_snapshot import LoadSnapshot, Need
from inferpulse.server.admission.adaptive.outlook import Outlook
from inferpulse.server.admission.adaptive.step_times import PromptTime
from inferpulse.server.admission.queue import Backlog
from inferpulse.server.admission.sizes import Medians
from inferpulse.server.admission.ticket import Ticket

_ERROR_SAMPLES = 200
# The step that is running, on average half of it, and the one that has been scheduled.
_STEPS_BEFORE = 1.5
_MOST_BUSY = 0.9
# As a power of four.
_SMALL_PROMPT = 5
# A wait is known late, when the load may have changed, so it corrects a forecast only so far.
_MOST_RATIO = 1.3


class Forecast(NamedTuple):
    made_at: float
    # From then to the first token, before any correction.
    seconds: float
    # Forecasts of one kind are off in one way. The most particular kind is first.
    kinds: tuple[Hashable, ...]
    must_wait: bool


class Predictions:
    def __init__(self, deadlines: Deadlines) -> None:
        self._deadlines = deadlines
        self._forecasts: dict[Ticket, Forecast] = {}
        # What first tokens took over their forecasts: as a ratio after a wait, and else in seconds.
        self._ratios, self._overheads_s = Medians(), Medians(21)
        self._errors: deque[float] = deque(maxlen=_ERROR_SAMPLES)

    @property
    def median_error(self) -> float | None:
        return statistics.median(self._errors) if self._errors else None

    def forecast(
        self, ticket: Ticket, need: Need, ahead: Backlog, outlook: Outlook, now: float
    ) -> Forecast | None:
        snapshot, signal = outlook.look(now), outlook.signal
        total, traffic = snapshot.total, zip(outlook.traffic, snapshot.bands, strict=True)
        # The share of the engine's time that each priority's prompts take.
        shares = [one.prefill_s * band.arrival_rate for one, band in traffic]
        if signal.source == "scheduler" and outlook.times.is_known:
            step_s = outlook.times.step_s(total.sequences + 1, total.context)
            seconds = engine_s(outlook.prompt_times[ticket], step_s, snapshot)
            # Prompts that come before its step is chosen lengthen that step.
            seconds += min(sum(shares), 1) * total.blocking_s / 2
            if total.sequences and not total.blocking_s and step_s:
                # The step that will be running when the engine gets it is not just half over.
                arrives_at = now + statistics.median_low(outlook.admitted.handovers_s)
                seconds += step_s / 2 - (arrives_at - outlook.engine.stepped_at) % step_s
        elif signal.source != "lost" and signal.first_tokens:
            seconds = signal.first_tokens.usual_s(ticket.uncached_tokens)
        else:
            return None
        if (
            ahead.first
            or policy.engine_is_full(need, snapshot)
            or policy.takes_kept_room(need, snapshot)
            or policy.delays_others(need, snapshot, may_overrun=True)
        ):
            own_share = 1 - min(sum(shares[: need.band]), _MOST_BUSY)
            seconds += self._wait_s(ticket, ahead, outlook, own_share, now) - total.blocking_s
            return Forecast(now, seconds, ((ticket.inner_share, ticket.is_output_learnt),), True)
        state = bool(total.sequences), total.blocking_s > 0
        sizes = [int(n).bit_length() // 2 for n in (ticket.uncached_tokens, ticket.prompt_tokens)]
        kinds = (state, *sizes), (state, sizes[0] > _SMALL_PROMPT)
        is_alike = need.time.is_seen or not outlook.times.is_known
        return Forecast(now, seconds, kinds if is_alike else (), False)

    def corrected_s(self, forecast: Forecast) -> float:
        _, seconds, kinds, must_wait = forecast
        if must_wait:
            return seconds * min(max(self._ratios.get(1, *kinds), 1 / _MOST_RATIO), _MOST_RATIO)
        return max(seconds + self._overheads_s.get(0, *kinds), seconds / 2)

    def remember(self, ticket: Ticket, forecast: Forecast) -> float:
        """Until its first token. Returns the corrected forecast."""
        self._forecasts[ticket] = forecast
        return self.corrected_s(forecast)

    def forget(self, ticket: Ticket) -> None:
        self._forecasts.pop(ticket, None)

    def learn(self, ticket: Ticket, first_at: float) -> None:
        forecast, actual_s = (
            self._forecasts.pop(ticket, None),
            first_at - ticket.request.received_at,
        )
        if forecast is None or min(forecast.seconds, actual_s) <= 0:
            return
        self._errors.append(abs((ticket.predicted_ttft_s or 0) / actual_s - 1))
        if forecast.must_wait:
            self._ratios.add((first_at - forecast.made_at) / forecast.seconds, *forecast.kinds)
        else:
            self._overheads_s.add(first_at - forecast.made_at - forecast.seconds, *forecast.kinds)

    def _wait_s(
        self, ticket: Ticket, ahead: Backlog, outlook: Outlook, own_share: float, now: float
    ) -> float:
        """Until the engine turns to it. Those before it start in order as others end, in the share
        of the time that better priorities' prompts leave."""
        snapshot, admitted, band = outlook.look(now), outlook.admitted, ticket.band
        # A better priority's room goes to its own next request.
        endings = [one for one in admitted.endings if one.band >= band] or admitted.endings
        running = [(left, count, held + count * left) for left, _, count, held in endings]
        # Other workers' requests are taken to be like ours.
        share = max(sum(b.sequences for b in admitted.bands), 1) / max(snapshot.total.sequences, 1)
        theirs = sum(snapshot.bands[n].waiting - admitted.bands[n].waiting for n in range(band + 1))
        reserve = policy.reserve_for(band, snapshot)
        slots = (snapshot.free_slots - reserve.slots - theirs) * share
        tokens = (snapshot.free_tokens - reserve.kv_tokens - theirs * ticket.kv_tokens) * share
        token_s = admitted.step_s * admitted.steps_per_token or admitted.token_s
        prompts_s = [
            outlook.prompt_times[one].prefill_s / outlook.times.ranks for one in ahead.first
        ]
        # Under overload, those that are too late by their turn are refused.
        latest = self._deadlines.latest if snapshot.bands[band].is_missing else {}
        seconds, made, growing = snapshot.total.blocking_s, 0.0, sum(one[1] for one in running)
        for one, prompt_s in zip([*ahead.first, ticket], [*prompts_s, 0], strict=True):
            while running and (slots < 0.5 or tokens < one.kv_tokens):
                ends_after, count, held = heapq.heappop(running)
                passed, made = max(ends_after - made, 0), max(ends_after, made)
                seconds, tokens = seconds + passed * token_s, tokens + held - passed * growing
                slots, growing = slots + count, growing - count
            if now + seconds / own_share <= latest.get(one, math.inf):
                held = one.kv_tokens + one.all_output_tokens
                heapq.heappush(running, (made + one.output_tokens, one.sequences, held))
                slots, growing = slots - one.sequences, growing + one.sequences
                seconds, tokens = seconds + prompt_s / share, tokens - one.kv_tokens
        if ahead.requests > len(ahead.first) > 0:
            outputs = statistics.fmean(one.all_output_tokens for one in ahead.first)
            each_s = statistics.fmean(prompts_s) / share + outputs * token_s / max(growing, 1)
            seconds += (ahead.requests - len(ahead.first)) * each_s
        return seconds / own_share


def engine_s(time: PromptTime, step_s: float, snapshot: LoadSnapshot) -> float:
    """From its release, now, to its first token."""
    steps = time.steps + _STEPS_BEFORE * bool(snapshot.total.sequences)
    return snapshot.total.blocking_s + time.prefill_s + steps * step_s
