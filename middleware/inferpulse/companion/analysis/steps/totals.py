"""Steps added up by make-up: what a run saves of its step model. Importing it loads no numpy."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from inferpulse.schema.runs import RecordedRun, StepTotal
from inferpulse.schema.step_model import Curve, FittedModel, Work

# A make-up with fewer steps than this may show one step's luck.
SURE_STEPS = 3
# Two runs are compared only if each has this many steps of make-ups that the other knows.
_LEAST_COMPARED = {"decode": 30, "prefill": 8}
_MOST_WEIGHT, _MOST_GROWTH_WEIGHT = 8, 100


class StepTotals:
    def __init__(self, totals: Iterable[StepTotal] = ()) -> None:
        self._sums: dict[tuple[int, ...], list[int]] = {}
        self.merge(totals)

    def add(self, work: Work, seconds: float) -> None:
        if (sums := self._sums.get(key := work.bucket)) is None:
            sums = self._sums[key] = [0] * len(StepTotal._fields)
        sums[0] += 1
        sums[1] += math.ceil(seconds * 1e6)
        sums[2] += work[0]
        sums[3] += work[1]
        sums[4] += work[2]
        sums[5] += work[3]
        sums[6] += work[4]

    def merge(self, totals: Iterable[StepTotal], times: int = 1) -> None:
        for one in totals:
            sums = self._sums.setdefault(one.mean_work.bucket, [0] * len(one))
            sums[:] = [total + times * more for total, more in zip(sums, one, strict=True)]

    def as_list(self) -> list[StepTotal]:
        return list(map(StepTotal._make, self._sums.values()))

    def take(self) -> list[StepTotal]:
        totals, self._sums = self.as_list(), {}
        return totals


def steps_of(runs: Iterable[RecordedRun]) -> list[StepTotal]:
    return StepTotals(total for run in runs for total in run.steps).as_list()


class SavedModel:
    """A step's mean time, from a run's totals. Blocks while it fits them."""

    def __init__(self, totals: Sequence[StepTotal]) -> None:
        from inferpulse.companion.analysis.steps.fitting import fit_curve, fit_growth

        weights = (min(one.steps.bit_length(), _MOST_WEIGHT) for one in totals)
        samples = [
            [(one.mean_work, one.mean_s)] * n for one, n in zip(totals, weights, strict=True)
        ]
        self.curve: Curve = fit_curve([sample for some in samples for sample in some])[0]
        self.totals: dict[tuple[int, ...], StepTotal] = {t.mean_work.bucket: t for t in totals}
        self._corrections = {
            key: one.mean_s / self.curve.seconds(one.mean_work)
            for key, one in self.totals.items()
            if one.steps >= SURE_STEPS
        }
        # Of each count, the least and the most: in steps with no prompt, and in those with one.
        self._ranges = [_ranges_of(totals, with_prompt) for with_prompt in (False, True)]
        # A larger batch than any seen follows the line through the larger ones that were. The curve
        # is no guide there: it cannot tell the cost of a sequence from that of its token.
        decodes = [one for one in totals if not one.prefills and one.steps >= SURE_STEPS]
        self._largest_batch = max((one.mean_work.sequences for one in decodes), default=0)
        # A batch of one often takes a faster path, and says little of the larger ones.
        smallest = max(self._largest_batch / 4, 2 if self._largest_batch > 2 else 1)
        upper = [one for one in decodes if one.mean_work.sequences >= smallest]
        self._growth = upper and fit_growth(
            [(one.mean_work, one.mean_s) for one in upper],
            [min(one.steps, _MOST_GROWTH_WEIGHT) for one in upper],
        )

    @property
    def misfit(self) -> float:
        """How far the curve is from the make-ups that were seen, as a mean share of their times."""
        errors = [abs(correction - 1) for correction in self._corrections.values()]
        return sum(errors) / max(len(errors), 1)

    def seconds(self, work: Work) -> float:
        tokens, sequences, context, pairs, prefills = work
        if (more := sequences - prefills - self._largest_batch) <= 0 or not self._growth:
            return self.curve.seconds(work) * self._corrections.get(work.bucket, 1)
        curve, (per_sequence, per_context_token) = self.curve, self._growth
        kept = self._largest_batch / (sequences - prefills)
        edge = Work(tokens - more, sequences - more, int(context * kept), pairs, prefills)
        for_tokens = curve.for_tokens(tokens) - curve.for_tokens(edge.tokens)
        for_context = per_context_token * (context - edge.context)
        return curve.seconds(edge) + max(per_sequence * more, for_tokens) + for_context

    def as_learnt(self) -> FittedModel:
        largest = Work(
            *map(max, zip(*(one.mean_work for one in self.totals.values()), strict=True))
        )
        return FittedModel(self.curve, largest, 1.0, self._corrections)

    def reach(self, work: Work) -> float:
        """How many times larger it is than any step of its kind that was seen. At least 1."""
        if not (ranges := self._ranges[work.prefills > 0]):
            return math.inf
        if not work.prefills:
            return max(work.sequences / ranges[1][1], work.context / max(ranges[2][1], 1), 1)
        decoding = Work(0, work.sequences - work.prefills, work.context)
        alone = max(work.tokens / ranges[0][1], work.pairs / max(ranges[3][1], 1), 1)
        return max(alone, self.reach(decoding)) if decoding.sequences else alone

    def surrounds(self, work: Work) -> bool:
        """Whether smaller and larger steps of its kind were both seen."""
        ranges = self._ranges[work.prefills > 0]
        counts = (0, 3) if work.prefills else (0, 1, 2)
        return bool(ranges) and all(ranges[n][0] <= work[n] <= ranges[n][1] for n in counts)


class Ratio(NamedTuple):
    """Later steps' time over earlier ones', with the quartiles of that among the make-ups."""

    estimate: float
    low: float
    high: float


def step_time_ratios(
    earlier: Sequence[StepTotal], later: Sequence[StepTotal]
) -> dict[str, Ratio | None]:
    """For `decode` and `prefill`. One is `None` if too few steps were alike. Blocks."""
    if not (earlier and later):
        return dict.fromkeys(_LEAST_COMPARED)
    before, after = SavedModel(earlier), SavedModel(later)
    ratios: dict[str, Ratio | None] = {}
    for kind, least in _LEAST_COMPARED.items():
        found = list(_of_same_makeup(before, after, kind))
        if sum(steps for _, steps in found) < least:
            found += _between_makeups(before, after, kind)
            found += ((1 / ratio, steps) for ratio, steps in _between_makeups(after, before, kind))
        ratios[kind] = _quartiles(found) if sum(steps for _, steps in found) >= least else None
    return ratios


def _of_kind(model: SavedModel, kind: str) -> Iterator[tuple[tuple[int, ...], StepTotal]]:
    return (item for item in model.totals.items() if bool(item[1].prefills) == (kind == "prefill"))


def _of_same_makeup(
    before: SavedModel, after: SavedModel, kind: str
) -> Iterator[tuple[float, int]]:
    """The curve only bridges the small difference between two steps of one bucket."""
    for key, new in _of_kind(after, kind):
        if (old := before.totals.get(key)) is not None:
            growth = before.curve.seconds(new.mean_work) / before.curve.seconds(old.mean_work)
            yield new.mean_s / old.mean_s / growth, min(old.steps, new.steps)


def _between_makeups(
    known: SavedModel, other: SavedModel, kind: str
) -> Iterator[tuple[float, int]]:
    for key, one in _of_kind(other, kind):
        if key not in known.totals and known.surrounds(work := one.mean_work):
            yield one.mean_s / known.seconds(work), one.steps


def _quartiles(found: list[tuple[float, int]]) -> Ratio:
    """A mean of n steps is as sure as the root of n."""
    ranked = sorted((ratio, math.sqrt(steps)) for ratio, steps in found)

    def at(share: float) -> float:
        left = share * sum(weight for _, weight in ranked)
        return next(ratio for ratio, weight in ranked if (left := left - weight) <= 0)

    return Ratio(at(0.5), at(0.25), at(0.75))


def _ranges_of(totals: Sequence[StepTotal], with_prompt: bool) -> list[tuple[int, int]]:
    works = [one.mean_work for one in totals if bool(one.prefills) == with_prompt]
    return [(min(counts), max(counts)) for counts in zip(*works, strict=True)]
