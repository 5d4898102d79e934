"""The requests that have been admitted, and what they will still ask of the engine."""

import bisect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from inferpulse.server.admission.adaptive.load_snapshot import Band
from inferpulse.server.admission.adaptive.policy import STEP_SHARE
from inferpulse.server.admission.adaptive.step_times import StepTimes
from inferpulse.server.admission.request_policy import BANDS
from inferpulse.server.admission.ticket import Ticket

# All of them are looked at this often at most. Those with no first token are at each decision.
SURVEY_EVERY_S = 0.1
# One that no engine has taken by then is busy with something else.
UNSEEN_S = 10.0
# A stream that is this far behind its token-time target cannot be saved.
_LOST_S = 1.0
_TRUSTED_GAIN = 0.5
_LEAST_GROWTH = 32


@dataclass(slots=True)
class Starting:
    """A request that has no first token yet."""

    tokens_left: float
    prefill_s: float
    blocking_s: float
    scheduled_at: float | None = None
    # What its times were worked out from.
    tokens: float = 0.0


class Ending(NamedTuple):
    tokens_left: float
    band: int
    sequences: int
    # The KV tokens that it holds now.
    held: float


class AdmittedRequests:
    def __init__(self, times: StepTimes, on_first_token: Callable[[Ticket, float], None]) -> None:
        self.bands = [Band() for _ in BANDS]
        # In the order of their release.
        self.starting: dict[Ticket, Starting] = {}
        # As of the last survey: soonest first, and the mean time that a token has taken.
        self.endings: list[Ending] = []
        self.token_s: float | None = None
        self.outputs = 0
        self.last_first_token_at = -math.inf
        self._times = times
        self._on_first_token = on_first_token
        self._tickets: dict[Ticket, None] = {}
        self._surveyed_at = -math.inf
        # The tokens from now at which the cache is at its fullest.
        self._peak_after = 0.0
        # A decoding step's time as the batch is now, and with one sequence.
        self.step_s = self._fastest_s = 0.0
        self._has_endings = False

    def __len__(self) -> int:
        return len(self._tickets)

    def add(self, ticket: Ticket) -> None:
        self._tickets[ticket] = None
        self.starting[ticket] = starting = Starting(ticket.uncached_tokens, 0, 0)
        self._time(ticket, starting)
        band = self.bands[ticket.band]
        band.sequences += ticket.request.choices
        band.prefill_tokens += starting.tokens_left
        band.blocking_s += starting.blocking_s
        band.kv_growth += self.growth_of(ticket)
        self._protect(ticket, ticket.output_tokens, 0)

    def usual_token_s(self) -> float:
        """Tokens were slow if many prompts have just run, and that need not go on."""
        return min(self.token_s or self.step_s, 2 * self.step_s or math.inf)

    def count_ending_within(self, seconds: float) -> int:
        tokens = seconds / self.step_s if self.step_s else math.inf
        return bisect.bisect(self.endings, tokens, key=lambda ending: ending.tokens_left)

    def growth_of(self, ticket: Ticket) -> float:
        """What its output would add to the cache's peak."""
        return ticket.request.choices * min(
            ticket.output_tokens, max(self._peak_after, _LEAST_GROWTH)
        )

    def remove(self, ticket: Ticket) -> bool:
        """Returns whether it was still counted."""
        if ticket in self.starting:
            self._has_started(ticket)
            self.starting.pop(ticket, None)
        if self._tickets.pop(ticket, True):
            return False
        self.bands[ticket.band].sequences -= ticket.request.choices
        self._has_endings = True
        return True

    def refresh(self, now: float, *, has_engine: bool, is_kv_tight: bool) -> None:
        # The room that an ending frees may be what the others were going to grow into.
        is_stale = (is_kv_tight and self._has_endings) or len(self) > 1.25 * len(self.endings)
        if is_stale or now - self._surveyed_at >= SURVEY_EVERY_S:
            self._survey(now)
            self._surveyed_at, self._has_endings = now, False
        for band in self.bands:
            band.prefill_tokens = band.blocking_s = 0.0
        for ticket, starting in list(self.starting.items()):
            is_elsewhere = starting.scheduled_at is None and now - ticket.since > UNSEEN_S
            if self._has_started(ticket) or (has_engine and is_elsewhere):
                del self.starting[ticket]
            elif has_engine:
                self._follow_prefill(ticket, starting)
                band, share = self.bands[ticket.band], starting.tokens_left / starting.tokens
                band.prefill_tokens += starting.tokens_left
                band.blocking_s += min(starting.blocking_s, share * starting.prefill_s)

    def _has_started(self, ticket: Ticket) -> bool:
        progress = ticket.request.progress
        if (at := progress.first_token_at()) is None:
            return progress.is_done()
        self.last_first_token_at = max(self.last_first_token_at, at)
        self._on_first_token(ticket, at)
        for band in self.bands:
            band.slack_s -= self.starting[ticket].prefill_s
        return True

    def _follow_prefill(self, ticket: Ticket, starting: Starting) -> None:
        progress = ticket.request.progress
        # The size is known once it is tokenized, and only a prompt of several steps has progress.
        if starting.scheduled_at is not None and self._times.steps_for(starting.tokens) == 1:
            return
        starting.scheduled_at = progress.scheduled_at()
        if (prompt := progress.prompt()).tokens is not None:
            ticket.take_size(prompt)
            starting.tokens_left = max(
                min(prompt.tokens - (prompt.computed or 0), ticket.uncached_tokens), 1
            )
            if ticket.uncached_tokens != starting.tokens:
                self._time(ticket, starting)

    def _time(self, ticket: Ticket, starting: Starting) -> None:
        tokens = starting.tokens = ticket.uncached_tokens
        starting.prefill_s = self._times.prefill_s(tokens, ticket.prompt_tokens - tokens)
        starting.blocking_s = self._times.blocking_s(tokens, starting.prefill_s)

    def _survey(self, now: float) -> None:
        endings, decoding_s, decoded = [], 0.0, 0.0
        sizes = sum(b.sequences for b in self.bands), sum(b.context for b in self.bands)
        self.step_s, self._fastest_s = self._times.step_s(*sizes), self._times.step_s(1, 0)
        self.outputs = 0
        for band in self.bands:
            band.kv_growth = band.context = 0.0
            band.slack_s = band.token_time_target = math.inf
        for ticket in list(self._tickets):
            progress, choices = ticket.request.progress, ticket.request.choices
            if progress.is_done():  # a slow client holds its ticket, but no slot
                self.remove(ticket)
                continue
            outputs, first_at = progress.outputs(), progress.first_token_at()
            made, taken_s = outputs / choices, 0 if first_at is None else now - first_at
            left = _tokens_left(ticket, made)
            endings.append(Ending(left, ticket.band, choices, ticket.prompt_tokens + outputs))
            self.bands[ticket.band].context += choices * ticket.prompt_tokens + outputs
            self.outputs += outputs
            decoding_s, decoded = decoding_s + taken_s, decoded + made
            if (target := ticket.request.policy.targets.token_time_s) is not None:
                self._protect(ticket, left, target * made - taken_s)
        endings.sort()
        self.endings = endings
        self.token_s = decoding_s / decoded if decoded else self.token_s
        self.bands[0].kv_growth, self._peak_after = _peak_growth(endings)

    def _protect(self, ticket: Ticket, tokens_left: float, ahead_s: float) -> None:
        """Its slack is how far it is ahead of its target, and part of what it will still gain. A
        target that a lone stream would miss protects nothing."""
        target, band = ticket.request.policy.targets.token_time_s, self.bands[ticket.band]
        if target is not None and target * STEP_SHARE > self._fastest_s:
            band.token_time_target = min(band.token_time_target, target)
            if ahead_s > -_LOST_S:
                gain_s = _TRUSTED_GAIN * tokens_left * max(target - self.step_s, 0)
                band.slack_s = min(band.slack_s, ahead_s + gain_s)


def _tokens_left(ticket: Ticket, outputs: float) -> float:
    """Where only a mean is known, each request draws its own from an exponential distribution.
    Otherwise they would all seem to end together."""
    limit, expected = ticket.request.max_tokens or math.inf, ticket.output_tokens
    if expected < limit:
        expected = outputs - expected * math.log(0.05 + 0.9 * (ticket.since * 997 % 1))
    return max(min(expected, limit) - outputs, 0)


def _peak_growth(endings: list[Ending]) -> tuple[float, float]:
    """With the tokens after which it comes. Just before each one ends, all that are left have
    grown by the tokens that it had left."""
    running = sum(ending.sequences for ending in endings)
    peak, freed = (0.0, 0.0), itertools.accumulate((ending.held for ending in endings), initial=0.0)
    for ending, before in zip(endings, freed, strict=False):
        peak = max(peak, (running * ending.tokens_left - before, ending.tokens_left))
        running -= ending.sequences
    return peak
