"""The requests that have been admitted, and what they will still ask of the engine."""

import itertools
import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from inferpulse.server.admission.adaptive.load_snapshot import Band
from inferpulse.server.admission.adaptive.policy import STEP_SHARE
from inferpulse.server.admission.adaptive.step_times import PromptTime, StepTimes
from inferpulse.server.admission.request_policy import BANDS
from inferpulse.server.admission.sizes import SizeEstimates
from inferpulse.server.admission.ticket import Ticket

# All of them are looked at this often at most. Those with no first token are at each decision.
SURVEY_EVERY_S = 0.1
# One that the app has not handed to its engine by then is busy with something else, such as
# fetching an image. Its prompt keeps no other back.
UNSEEN_S = 0.5
# The endings that are expected within this time give the rate at which room comes free.
_ENDINGS_WITHIN_S = 2.0
# A stream that is this far behind its token-time target cannot be saved.
_LOST_S = 1.0
_TRUSTED_GAIN = 0.5
_LEAST_GROWTH = 32
# Of a first-token target. The rest is for the errors of the estimates.
_AIMED_SHARE = 0.8
_HANDOVER_SAMPLES = 32
# Measured token times are averaged over about this long.
_PACE_S = 2.0


@dataclass(slots=True)
class Starting:
    """A request that has no first token yet."""

    time: PromptTime
    tokens_left: float
    is_accepted: bool = False
    scheduled_at: float | None = None


class Ending(NamedTuple):
    tokens_left: float
    band: int
    sequences: int
    # The KV tokens that its ending would free now.
    held: float


class Listener(Protocol):
    def accepted(self, ticket: Ticket, time: PromptTime, now: float) -> None: ...

    def first_token_came(self, ticket: Ticket, time: PromptTime, at: float) -> None: ...

    def fell_behind(self, ticket: Ticket, now: float) -> None:
        """It will miss its token-time target."""


class AdmittedRequests:
    def __init__(self, times: StepTimes, sizes: SizeEstimates, listener: Listener) -> None:
        self.bands = [Band() for _ in BANDS]
        # In the order of their release.
        self.starting: dict[Ticket, Starting] = {}
        self.last_first_token_at = -math.inf
        # The latest times from a release until the engine had the request, in order of length.
        self.handovers_s = [0.0]
        self._handovers_s: deque[float] = deque(maxlen=_HANDOVER_SAMPLES)
        # As of the last survey: soonest first, and the tokens that have been made since the start.
        self.endings: list[Ending] = []
        self.outputs = 0
        # A decoding step's time as the batch is now.
        self.step_s = 0.0
        # Measured: the time between a stream's tokens, and the steps. Speculation makes several
        # tokens in a step, and a pipeline one in several.
        self.token_s, self.steps_per_token = 0.0, 1.0
        self._pace = [0.0, 0.0, 0.0]
        self._times, self._sizes, self._listener = times, sizes, listener
        # Each with its outputs at the last survey.
        self._tickets: dict[Ticket, int] = {}
        self._surveyed_at, self._surveyed_steps = -math.inf, 0
        # The tokens from now at which the cache is at its fullest.
        self._peak_after = 0.0
        self._changes = 0
        # Made and expected.
        self._all_outputs = 0.0

    def __len__(self) -> int:
        return len(self._tickets)

    def add(self, ticket: Ticket, time: PromptTime) -> None:
        self._tickets[ticket] = 0
        self.starting[ticket] = Starting(time, ticket.uncached_tokens)
        band = self.bands[ticket.band]
        band.sequences += ticket.sequences
        band.context += ticket.sequences * ticket.prompt_tokens
        band.kv_growth += self.growth_of(ticket)
        self._all_outputs += ticket.all_output_tokens
        self._changes += 1

    def remove(self, ticket: Ticket, now: float) -> None:
        if (starting := self.starting.get(ticket)) is not None:
            self._follow(ticket, starting, now)
            self.starting.pop(ticket, None)
        if self._tickets.pop(ticket, None) is not None:
            self.bands[ticket.band].sequences -= ticket.sequences
            self._changes += 1

    def growth_of(self, ticket: Ticket) -> float:
        """What its output would add to the cache's peak."""
        return ticket.sequences * min(ticket.output_tokens, max(self._peak_after, _LEAST_GROWTH))

    def unwritten_tokens(self) -> float:
        """What they will yet add to the prompts that the app has accepted."""
        unseen = (t for t, starting in self.starting.items() if not starting.is_accepted)
        return self._all_outputs + sum(ticket.uncached_tokens for ticket in unseen)

    def refresh(self, now: float, steps: int, *, has_engine: bool) -> None:
        """`steps` are those that the engine has run."""
        for ticket, starting in list(self.starting.items()):
            self._follow(ticket, starting, now)
        if now - self._surveyed_at >= SURVEY_EVERY_S or 4 * self._changes > len(self.endings):
            self._survey(now, steps)
        for band in self.bands:
            band.unstarted = band.prefill_tokens = band.blocking_s = band.kv_due = 0.0
            band.step_slack_s = math.inf
        if has_engine:
            self._add_up_prompts(now)
        else:
            for ticket in self.starting:
                self.bands[ticket.band].unstarted += bool(ticket.request.stream)

    def _follow(self, ticket: Ticket, starting: Starting, now: float) -> None:
        progress = ticket.request.progress
        first_at, is_news = progress.first_token_at(), False
        if starting.scheduled_at is None and (at := progress.scheduled_at()) is not None:
            starting.scheduled_at, is_news = at, True
        is_new = not starting.is_accepted and progress.is_accepted()
        if is_news or is_new or (starting.scheduled_at is not None and starting.time.steps > 1):
            ticket.take_size(prompt := progress.prompt())
            tokens = ticket.uncached_tokens
            starting.time = self._times.of_prompt(tokens, ticket.prompt_tokens - tokens)
            starting.tokens_left = max(
                min(ticket.prompt_tokens - (prompt.computed or 0), tokens), 1
            )
            self._count_sequences(ticket)
        if is_new:
            starting.is_accepted = True
            if (at := progress.queued_at()) is not None:
                self._handovers_s.append(at - ticket.since)
                self.handovers_s = sorted(self._handovers_s)
            self._listener.accepted(ticket, starting.time, now)
        if starting.is_accepted and ticket.request.operation == "embeddings" and progress.is_done():
            first_at = first_at or now  # its whole answer counts as its first token
        if first_at is not None:
            self.last_first_token_at = max(self.last_first_token_at, first_at)
            self._listener.first_token_came(ticket, starting.time, first_at)
            for band in self.bands:
                band.stream_slack_s -= starting.time.prefill_s
        if first_at is not None or progress.is_done():
            del self.starting[ticket]

    def _count_sequences(self, ticket: Ticket) -> None:
        """The engine's count replaces what the request said."""
        if (left := ticket.request.progress.sequences_left()) and left != ticket.sequences:
            self.bands[ticket.band].sequences += left - ticket.sequences
            ticket.sequences = left

    def _add_up_prompts(self, now: float) -> None:
        times, began = self._times, math.inf
        for starting in self.starting.values():
            if starting.scheduled_at is not None and starting.time.steps == 1:
                began = min(began, starting.scheduled_at)
        # A step can be scheduled while the one before it still runs.
        done_s = max(now - max(began, self.last_first_token_at), 0) / times.ranks
        backlog_s = 0.0
        for ticket, starting in self.starting.items():
            band, time, left = self.bands[ticket.band], starting.time, starting.tokens_left
            if is_started := starting.scheduled_at is not None:
                band.kv_due += max(left - times.chunk_tokens, 0)
            else:
                band.kv_due += ticket.kv_tokens
                band.unstarted += 1
                if not starting.is_accepted and now - ticket.since > UNSEEN_S:
                    continue
            is_cut = times.chunk_tokens < times.step_tokens
            band.prefill_tokens += min(left, 2 * times.chunk_tokens) if is_cut else left
            left_s = min(time.blocking_s, time.prefill_s * left / ticket.uncached_tokens)
            if is_started and time.steps == 1:
                left_s, done_s = max(left_s - done_s, 0), max(done_s - left_s, 0)
            band.blocking_s += left_s
            backlog_s += left_s
            if is_started and left <= times.chunk_tokens:
                continue
            for other in self.bands:
                other.step_slack_s -= time.first_step_s
                # One that has been made late is beyond help.
                other.step_slack_s = other.step_slack_s if other.step_slack_s > 0 else math.inf
            if (target := ticket.request.policy.targets.first_token_s) is not None:
                slack_s = (
                    ticket.request.received_at
                    + _AIMED_SHARE * target
                    - now
                    - backlog_s
                    - 4 * self.step_s
                )
                if 0 < slack_s < band.step_slack_s:
                    band.step_slack_s = slack_s

    def _survey(self, now: float, steps: int) -> None:
        endings, made_since, streams = [], 0, 0
        sizes = sum(b.sequences for b in self.bands), sum(b.context for b in self.bands)
        self.step_s = self._times.step_s(*sizes)
        for band in self.bands:
            band.kv_growth = band.context = band.ending_rate = band.turnover = 0.0
            band.stream_slack_s = band.token_time_target = math.inf
        self._all_outputs = 0
        soon = _ENDINGS_WITHIN_S / self.token_s if self.token_s else 0
        for ticket, before in list(self._tickets.items()):
            progress, band = ticket.request.progress, self.bands[ticket.band]
            if progress.is_done():  # a slow client holds its ticket, but no slot
                self.remove(ticket, now)
                continue
            self._tickets[ticket] = outputs = progress.outputs()
            if ticket.request.choices > 1:
                self._count_sequences(ticket)
            if before:
                made_since, streams = made_since + outputs - before, streams + ticket.sequences
            self.outputs += outputs - before
            made = outputs / ticket.request.choices
            left, held = self._sizes.outputs_left(ticket, made), ticket.kv_tokens + outputs
            endings.append(Ending(left, ticket.band, ticket.sequences, held))
            band.context += ticket.sequences * ticket.prompt_tokens + outputs
            self._all_outputs += outputs + ticket.sequences * left
            if outputs or progress.scheduled_at() is not None:
                length = ticket.output_tokens if ticket.is_output_learnt else made + left
                band.turnover += ticket.sequences / (1 + max(length, made) * self.steps_per_token)
            if left < soon and ticket.is_output_learnt:
                band.ending_rate += ticket.sequences / _ENDINGS_WITHIN_S
            if (target := ticket.request.policy.targets.token_time_s) is not None:
                self._protect_stream(ticket, target, made, left, now)
        if streams:
            self._measure_pace(
                now - self._surveyed_at, steps - self._surveyed_steps, made_since / streams
            )
        endings.sort()
        self.endings, self._changes = endings, 0
        self._surveyed_at, self._surveyed_steps = now, steps
        self.bands[0].kv_growth, self._peak_after = _peak_growth(endings)

    def _measure_pace(self, seconds: float, steps: int, tokens: float) -> None:
        """`tokens` are what each stream has made in that time."""
        kept, new = math.exp(-seconds / _PACE_S), (seconds, steps / self._times.ranks, tokens)
        self._pace = [kept * old + more for old, more in zip(self._pace, new, strict=True)]
        seconds, all_steps, tokens = self._pace
        if tokens >= 1:
            self.token_s = seconds / tokens
        if tokens >= 20 and all_steps:
            self.steps_per_token = all_steps / tokens

    def _protect_stream(
        self, ticket: Ticket, target: float, made: float, left: float, now: float
    ) -> None:
        """Its slack is how far it is ahead of its target, and part of what it will still gain. A
        stream that would miss its target even alone holds nobody back."""
        band, context = self.bands[ticket.band], ticket.sequences * ticket.prompt_tokens
        fastest_s = self._times.step_s(ticket.sequences, context) * self.steps_per_token
        if not 0 < fastest_s < target * STEP_SHARE:
            return
        band.token_time_target = min(band.token_time_target, target)
        first_at = ticket.request.progress.first_token_at()
        ahead_s = 0 if first_at is None else target * made - (now - first_at)
        if ahead_s + left * (target - fastest_s) < 0:
            self._listener.fell_behind(ticket, now)
        if ahead_s > -_LOST_S:
            gain_s = _TRUSTED_GAIN * left * max(target - self.step_s * self.steps_per_token, 0)
            band.stream_slack_s = min(band.stream_slack_s, ahead_s + gain_s)


def _peak_growth(endings: list[Ending]) -> tuple[float, float]:
    """With the tokens after which it comes. Just before each one ends, all that are left have
    grown by the tokens that it had left."""
    running = sum(ending.sequences for ending in endings)
    peak, freed = (0.0, 0.0), itertools.accumulate((ending.held for ending in endings), initial=0.0)
    for ending, before in zip(endings, freed, strict=False):
        peak = max(peak, (running * ending.tokens_left - before, ending.tokens_left))
        running -= ending.sequences
    return peak
