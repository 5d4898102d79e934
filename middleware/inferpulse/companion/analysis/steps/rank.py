"""One engine's steps: who was in each, what it should have taken, and who lost time to whom."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from inferpulse.companion.analysis.requests.prompt_cache import MissKind
from inferpulse.companion.analysis.steps.account import Account, EngineSequence
from inferpulse.companion.analysis.steps.batch import Batch, prompt_weight
from inferpulse.companion.analysis.steps.history import LoggedChange, LoggedStep, StepHistory
from inferpulse.companion.analysis.steps.losses import Loss, LossLog
from inferpulse.companion.analysis.steps.model import PAUSE_S, Estimate, StepTimeModel
from inferpulse.companion.analysis.steps.split import Clocks, StepParts, split_step
from inferpulse.companion.analysis.steps.tally import SHORTEST_NAMED_S
from inferpulse.companion.analysis.steps.totals import StepTotals
from inferpulse.schema.codes import DelayCause
from inferpulse.schema.engine import Blocked, Change, TokenKind
from inferpulse.schema.step_model import Work

# Steps are reported in groups, so a shorter silence says nothing.
REPORT_LAG_S = 0.5
_CAPPED_STEPS = 3
# A result that is read within this share of the next launch's time was not waited for.
_UNWAITED_SHARE = 0.25
# In a run of steps whose ends are seen late, each gives back this share of its time, so that the
# errors of their estimates cannot add up.
_GIVEN_BACK = 0.1


class Losses(NamedTuple):
    """What a sequence loses at each moment, if it has started and if it has not."""

    running: LossLog
    waiting: LossLog


# By sequence: how its chunk's time divides among the reasons why those tokens were not cached.
_MissShares = dict[EngineSequence, list[tuple[MissKind, float]]]


class _Launch(NamedTuple):
    began: float
    returned: float

    def held_until(self, seen: float) -> bool:
        return seen - self.returned <= _UNWAITED_SHARE * (self.returned - self.began)


class Rank:
    """Pure: each report brings its time."""

    def __init__(
        self,
        number: int,
        charge: Callable[[EngineSequence], None],
        *,
        reports_step_start: bool,
        engine: str = "",
    ) -> None:
        """`charge` adds a sequence's share of GPU time to its account."""
        self.engine = engine
        self.number = number
        self.reports_step_start = reports_step_start
        # Its steps run on the server's event loop, which they make late.
        self.shares_loop = False
        self.sequences: dict[Hashable, EngineSequence] = {}
        self.batch = Batch()
        self.model = StepTimeModel()
        # Of the steps since history last took them.
        self.totals = StepTotals()
        self.history = StepHistory()
        self.losses = Losses(LossLog(), LossLog())
        # The end of the last step.
        self.logged_until = -math.inf
        self.lost_since: float | None = None
        self.busy_s = 0.0
        self.steps = self.times_lost = 0
        self._charge = charge
        self._started_at = -math.inf
        self._blocked: Blocked | None = None
        self._changes: list[LoggedChange] = []
        self._slow_steps = 0
        # Of the step after the present one.
        self._launch: _Launch | None = None
        # If the last step's end was seen late, it was taken to have come this much earlier.
        self._early_s: float | None = None

    @property
    def is_busy(self) -> bool:
        """Whether steps after `logged_until` are still to be reported."""
        if self.reports_step_start:
            return len(self.batch) > 0
        return any(m.new_tokens and m.account.record for m in self.sequences.values())

    def add(self, key: Hashable, account: Account, queued_at: float, prompt: int = 0) -> None:
        self.remove(key, queued_at)
        sequence = EngineSequence(key, account, self, queued_at, len(account.sequences), prompt)
        self.sequences[key] = sequence
        account.is_logged, account.rank_number = True, self.number
        if account.request_id is not None and account.final_delays is None:
            account.sequences.append(sequence)

    def remove(self, key: Hashable, at: float) -> None:
        if (sequence := self.sequences.pop(key, None)) is not None:
            if sequence.new_tokens:
                self._set(sequence, 0, 0, sequence.kind)
            sequence.removed_at = at
            self._charge(sequence)

    def begin_step(
        self,
        at: float,
        changes: Iterable[Change],
        blocked: Blocked | None,
        *,
        prefill_only: bool = False,
    ) -> None:
        """Not needed for a step that follows the last at once, and is like it."""
        start = self.logged_until if self._early_s else max(at, self.logged_until)
        self._started_at = start
        self._blocked = blocked
        self.batch.hold_decoding(prefill_only)
        if self.lost_since is not None or start - self.logged_until > PAUSE_S:
            self._add_silence(self.losses, start)
        was_lost, self.lost_since = self.lost_since is not None, None
        for key, new_tokens, context, kind in changes:
            if (sequence := self.sequences.get(key)) is None:
                continue
            self._set(sequence, new_tokens, context, kind)
            if new_tokens:
                # It began, unseen, while reports were missing.
                sequence.account.misses_steps |= was_lost and context > 0
                sequence.started_at = min(sequence.started_at, start)
                sequence.charged_until = min(sequence.charged_until, start)
                if kind == "decode":
                    sequence.decoding_at = min(sequence.decoding_at, start)

    def note_launch(self, began: float, returned: float) -> None:
        self._launch = _Launch(began, returned)

    def end_step(self, at: float, clocks: Clocks) -> None:
        if self.lost_since is not None or not self.batch.computed:
            self._launch = self._early_s = None
            return
        batch, start, (work, decode) = self.batch, self._started_at, self.batch.work()
        end, estimate, misleads = max(at, start), self._estimate(work, decode, clocks), False
        if self._launch is not None or self._early_s is not None:
            end, misleads = self._correct_end(end, estimate)
        seconds = end - start
        self._slow_steps = self._slow_steps + 1 if seconds > estimate.limit_s else 0
        throttled = clocks == "held" or (clocks == "capped" and self._slow_steps >= _CAPPED_STEPS)
        parts = split_step(seconds, estimate, has_prefill=work.prefills > 0, throttled=throttled)
        prefills = self._divide_prefill(work, parts)
        misses = self._miss_shares(prefills, work)
        if prefills or parts.excess or self._blocked:
            self._add_losses(self.losses, end, parts, prefills, misses)
        for sequence, prefill_s in prefills:
            _charge_misses(sequence, prefill_s, misses)
        excess_s = seconds - parts.decode_s - parts.prefill_s
        is_modelled = not (work.prefills and batch.has_media)
        batch.finish_step(self.model.curve, decode, parts.decode_s, prefills, excess_s)
        # A node that is slowed from its start has nothing else to learn from.
        if is_modelled and not misleads and not (throttled and estimate.in_range):
            self.model.learn(work, seconds, estimate, end)
        is_pause = seconds > estimate.limit_s + PAUSE_S and self._slow_steps < _CAPPED_STEPS
        # The very first step has no estimate, and is often a slow warm-up.
        if is_modelled and seconds > 0 and estimate.expected_s and not (misleads or is_pause):
            self.totals.add(work, seconds)

        expected_s = estimate.expected_s if is_modelled and estimate.expected_s else None
        sizes = work.tokens, work.sequences, work.context, work.prefills
        changes, self._changes = tuple(self._changes), []
        self.history.add(LoggedStep(start, end, expected_s, *sizes, self._blocked, changes))
        self.logged_until = self._started_at = end
        self.busy_s += seconds
        self.steps += 1

    def lose(self, at: float) -> None:
        """Reports are missing. Until the next `begin_step` nothing is known, and it starts from an
        empty batch."""
        if self.lost_since is None:
            self.lost_since = at
            self.times_lost += 1
        for sequence in self.sequences.values():
            sequence.account.misses_steps = True
            self.batch.set(sequence, 0, 0, sequence.kind)
        self._changes, self._launch, self._early_s = [], None, None

    def losses_so_far(self, now: float, clocks: Clocks) -> Losses | None:
        """Since the last step, as if the present one ended now. They are not kept."""
        seconds = now - self._started_at
        if seconds < REPORT_LAG_S and self.lost_since is None:
            return None
        # The silence before a step that never ended has been kept already.
        losses = Losses(*(LossLog(after=kept.last_end) for kept in self.losses))
        if self.lost_since is not None or not (self.reports_step_start and self.batch.computed):
            self._add_silence(losses, now, is_known=self.reports_step_start)
            return losses
        work, decode = self.batch.work()
        estimate = self._estimate(work, decode, clocks)
        parts = split_step(seconds, estimate, has_prefill=work.prefills > 0, throttled=False)
        prefills = self._divide_prefill(work, parts)
        self._add_losses(losses, now, parts, prefills, self._miss_shares(prefills, work))
        return losses

    def _set(
        self, sequence: EngineSequence, new_tokens: int, context: int, kind: TokenKind
    ) -> None:
        self.batch.set(sequence, new_tokens, context, kind)
        account = sequence.account
        change = LoggedChange(account.request_id, account.tenant, new_tokens, context, kind)
        self._changes.append(change)

    def _estimate(self, work: Work, decode: Work, clocks: Clocks) -> Estimate:
        # A slowdown is read late, and by then the drift has followed it.
        estimate = self.model.estimate(work, decode, with_drift=clocks != "held")
        if work.prefills and self.batch.has_media:
            return estimate._replace(limit_s=math.inf, in_range=False)
        return estimate

    def _correct_end(self, seen: float, estimate: Estimate) -> tuple[float, bool]:
        """If the next launch held the scheduler past this step's end, that end is only known to lie
        between the launch and `seen`. Also says whether the step's time would mislead the model."""
        launch, early_s, self._launch, self._early_s = self._launch, self._early_s, None, None
        start, (_, expected_s, limit_s, in_range) = self._started_at, estimate
        if launch is None or not launch.held_until(seen):
            # After a start that was seen late and left so, it took at least this long.
            return seen, in_range and early_s == 0 and seen - start < expected_s
        likely = seen
        if in_range and early_s:
            apart_s = max(seen - start - early_s, expected_s)
            likely = start + min(apart_s * (1 + _GIVEN_BACK), limit_s)
        elif in_range and seen - start > limit_s:
            likely = start + expected_s
        end = min(max(likely, launch.began), seen)
        self._early_s = seen - end
        # After an exact start, it took at most this long. Between two late ends the errors cancel.
        is_too_long = in_range and early_s is None and end - start > expected_s
        return end, is_too_long or launch.began < likely < seen

    def _divide_prefill(self, work: Work, parts: StepParts) -> list[tuple[EngineSequence, float]]:
        if not work.prefills:
            return []
        shares = self.batch.prefill_shares(self.model.curve, work)
        return [(sequence, share * parts.prefill_s) for sequence, share in shares]

    def _add_silence(self, losses: Losses, until: float, *, is_known: bool = True) -> None:
        is_pause = is_known and self.lost_since is None
        for log in losses:
            log.add(Loss(self.logged_until, until, "engine_pause" if is_pause else "unexplained"))

    def _add_losses(
        self,
        losses: Losses,
        end: float,
        parts: StepParts,
        prefills: list[tuple[EngineSequence, float]],
        misses: _MissShares,
    ) -> None:
        """The parts are laid end to end: decoding, each prompt, and then the excess."""
        start, blocked = self._started_at, self._blocked
        work_end = start + parts.decode_s + parts.prefill_s if parts.excess else end
        if blocked == "token_budget" and parts.prefill_s:
            at, scale = start, (work_end - start) / parts.prefill_s
            for sequence, seconds in prefills:
                for loss in self._prompt_losses(sequence, misses, at, at := at + seconds * scale):
                    losses.waiting.add(loss)
        elif blocked == "other":
            losses.waiting.add(Loss(start, work_end, "unexplained"))
        elif blocked is not None:
            of_kv = blocked == "kv_full"
            holder = self.batch.largest_holder(of_kv=of_kv)
            cause: DelayCause = "kv_full" if of_kv else "batch_full"
            losses.waiting.add(Loss(start, work_end, cause, None, holder))
        at = start + parts.decode_s
        for sequence, seconds in prefills:
            for log in losses if blocked is None else (losses.running,):
                for loss in self._prompt_losses(sequence, misses, at, at + seconds):
                    log.add(loss)
            at += seconds
        for cause, seconds in parts.excess:
            for log in losses:
                log.add(Loss(at, at + seconds, cause))
            at += seconds

    def _miss_shares(self, prefills: list[tuple[EngineSequence, float]], work: Work) -> _MissShares:
        found: _MissShares = {}
        for sequence, _ in prefills:
            if missing := sequence.cache and sequence.cache.missing.get(sequence.place):
                chunk = sequence.context, sequence.context + sequence.new_tokens
                weigh = partial(prompt_weight, self.model.curve, work)
                found[sequence] = list(missing.shares(*chunk, weigh))
        return found

    def _prompt_losses(
        self, sequence: EngineSequence, misses: _MissShares, start: float, end: float
    ) -> Iterator[Loss]:
        """Computing evicted tokens again is a loss to the request itself too, and not its doing."""
        shares = misses.get(sequence, ())
        if (evicted := sum(n for kind, n in shares if kind == "evicted")) and sequence.cache:
            by = sequence.cache.missing[sequence.place].evicted_by
            yield Loss(start, start := start + evicted * (end - start), "cache_evicted", None, by)
        yield self._prefill_loss(sequence, start, end)

    def _prefill_loss(self, sequence: EngineSequence, start: float, end: float) -> Loss:
        account = sequence.account
        account.blamed_until = max(account.blamed_until, end)
        is_whole_prompt = (
            sequence.started_at == self._started_at
            and len(account.sequences) == 1
            and sequence.context + sequence.new_tokens == account.prompt_tokens
        )
        culprit = account if account.request_id else None
        is_minor = is_whole_prompt and end - start < SHORTEST_NAMED_S
        return Loss(start, end, "other_prefill", culprit, account.tenant, is_minor=is_minor)


def _charge_misses(sequence: EngineSequence, seconds: float, misses: _MissShares) -> None:
    if (cache := sequence.cache) is not None and sequence in misses:
        for kind, share in misses[sequence]:
            cache.seconds[kind] = cache.seconds.get(kind, 0) + share * seconds
        cache.missing[sequence.place].advance(sequence.context + sequence.new_tokens)
