"""A recording made ready for replays, the backtest of it, and how much of it a node can take."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, get_args

from inferpulse.companion.analysis.steps.totals import SavedModel, StepTotals
from inferpulse.schema.runs import RecordedRun, StepTotal
from inferpulse_app.planning.limit import HIGHEST_SCALE, LOWEST_SCALE, Limit
from inferpulse_app.planning.replay import Replay, Replayer, Result
from inferpulse_app.planning.traffic import Recorded, Traffic, busiest, demand_of, is_whole
from inferpulse_app.planning.variant import Variant
from inferpulse_app.simulation.engine import Pipeline

LEAST_REQUESTS = 30
# The search for a limit replays no more requests than this. A gate makes each one cost more.
SEARCHED = {"none": 36_000, "fixed": 12_000, "adaptive": 3600}
# First guesses and suggestions use this share of that, and the choice of a pipeline so many.
_SAMPLE_SHARE, _FITTED_REQUESTS = 1 / 16, 600
# A pipeline other than the one that the flags suggest must fit this many times better.
_CLEARLY_BETTER = 1.15
# More than this outside the engine's steps is no overhead, but something that the model lacks.
MAX_LATENCY_S = 0.05
# A backtest that is further off withholds the answer.
MAX_TIME_ERROR, MAX_UNEXPLAINED_MISSES = 0.25, 0.1
# So does a limit at which steps are on average this many doublings larger than any that was seen.
MAX_REACH = 3.0
# The doubt about step times: always, for each such doubling, and for each thing not modelled.
_LEAST_DOUBT, _DOUBT_PER_DOUBLING, _DOUBT_IF_NOT_MODELLED = 0.03, 0.05, 0.15
# Traffic has lasted once it has come for this many times its slow requests' time, and this long.
_LASTING, _LASTING_S, _MAX_REPEATED = 15, 30.0, 5000


class CannotReplay(Exception):
    """Its text is a sentence for the operator."""


class MaxScale(NamedTuple):
    estimate: float | None = None
    low: float | None = None
    high: float | None = None


class Study:
    """Raises `CannotReplay`. The runs have one setup. Each method adds its reasons to `notes`."""

    def __init__(
        self,
        runs: Sequence[RecordedRun],
        on_progress: Callable[[int], None],
        *,
        is_brief: bool = False,
    ) -> None:
        """A brief one keeps only a sample of a large recording."""
        self.notes: list[str] = []
        self.demand, steps, setup = demand_of(runs), StepTotals(), runs[-1].setup
        for run in runs:
            steps.merge(run.steps)
        if setup is None or not steps.as_list():
            raise CannotReplay(
                "This history has none of the engine's steps. A replay needs an engine with its "
                "scheduler hooks on: see `inferpulse doctor`."
            )
        if not any(is_whole(one.request) for one in self.demand):
            raise CannotReplay("No request in this history was completed, so none can be replayed.")
        ranks = 1 + max(one.request.demand.rank for one in self.demand)
        variant = _with_seen_steps(Variant.recorded(setup, ranks), steps.as_list(), self.demand)
        if is_brief:
            self.demand = list(_usable_stretch(self.demand, _sample_size(variant)))
        self.replayer = Replayer(SavedModel(steps.as_list()), variant, on_progress)
        self.traffic = Traffic(self.demand, variant.shape)
        self._stretches = {len(self.demand): self.traffic}
        self.recorded = self._with_best_pipeline(variant)
        self.actual = Replay([Result.recorded(one.request) for one in self.demand])

    @cached_property
    def backtest(self) -> Replay:
        return self.replayer.run(self.traffic.arrivals, self.recorded, 1)

    def replay(self, variant: Variant, scale: float, traffic: Traffic | None = None) -> Replay:
        traffic = traffic or self.traffic
        if (traffic, variant, scale) == (self.traffic, self.recorded, 1):
            return self.backtest
        return self.replayer.run(traffic.arrivals, variant, scale)

    def describe_backtest(self) -> dict[str, Any]:
        return {"predicted": self.backtest.describe(), "actual": self.actual.describe()}

    @cached_property
    def distrust(self) -> str | None:
        """Why the backtest shows that no replay can be believed."""
        replayed, actual = self._missed_shares
        for measure, error in self._errors.items():
            if error > MAX_TIME_ERROR:
                return f"the backtest's {measure} is {error:.0%} off"
        if abs(replayed - actual) > MAX_UNEXPLAINED_MISSES and not self._both_overloaded:
            return (
                f"{actual:.0%} of requests missed their targets, and {replayed:.0%} in the backtest"
            )
        return None

    def searched(self, variant: Variant) -> Traffic:
        """All the traffic, or its busiest stretch if that would take too long."""
        return self._stretch(SEARCHED[_gate_of(variant)])

    def sample(self, variant: Variant) -> Traffic:
        return self._stretch(_sample_size(variant))

    def limit_of(self, traffic: Traffic, variant: Variant, guess: float = 1.0) -> Limit:
        limit = Limit(lambda scale: self.replayer.run(traffic.arrivals, variant, scale), guess)
        if traffic is self.traffic and variant == self.recorded:
            limit.replays[1] = self.backtest
        return limit

    def lasting_limit(self, traffic: Traffic, variant: Variant, guess: float = 1.0) -> Limit:
        """As if the traffic went on. A short stretch ends before its queue has had time to grow."""

        def replay_at(scale: float) -> Replay:
            arrivals = traffic.repeated(self._repeats(traffic, scale))
            return self.replayer.run(arrivals, variant, scale)

        return Limit(replay_at, guess)

    def alone(self, traffic: Traffic, variant: Variant) -> Replay:
        """Each request on an idle node."""
        targets = {name: value for name, value in variant.settings.items() if "target" in name}
        return self.replayer.run(traffic.arrivals, variant._replace(settings=targets), 1e-5)

    def max_scale(self, variant: Variant, attainment: float) -> tuple[MaxScale, Limit | None]:
        """With the replays that it came from. The variant has targets."""
        traffic, sample = self.searched(variant), self.sample(variant)
        guess = self.limit_of(sample, variant).find(attainment, 1.2) if sample is not traffic else 1
        limit = self.limit_of(traffic, variant, min(max(guess, LOWEST_SCALE), HIGHEST_SCALE))
        if (
            judged := len(limit.at(next(iter(limit.replays), guess or 1)).strains)
        ) < LEAST_REQUESTS:
            self.notes.append(
                f"There is too little history: {judged} requests had a target, and it takes "
                f"{LEAST_REQUESTS}."
            )
            return MaxScale(), None
        if min(one.attainment or 0 for one in limit.replays.values()) < attainment and (
            (best := self.alone(traffic, variant).attainment or 0) < attainment
        ):
            self.notes.append(
                f"Even alone on an idle node, {1 - best:.1%} would miss their targets."
            )
            return MaxScale(0.0, 0.0, 0.0), limit
        return self._range(traffic, variant, limit, attainment), limit

    def _range(self, traffic: Traffic, variant: Variant, limit: Limit, wanted: float) -> MaxScale:
        estimate = brief = limit.find(wanted)
        lasting, there = limit, limit.nearest(estimate or LOWEST_SCALE)
        if estimate and self._repeats(traffic, estimate) > 1:
            lasting = self.lasting_limit(traffic, variant, estimate)
            if (longer := lasting.find(wanted)) < estimate / 1.1:
                self.notes.append(
                    f"There is little history: at {estimate:.2g} times its speed it lasts "
                    f"{traffic.seconds / estimate:.2g} s. If it went on, the limit would be "
                    f"{longer:.2g} times."
                )
            if longer < estimate / 1.5:
                estimate, there = longer, lasting.nearest(longer or LOWEST_SCALE)
        if there.extrapolated >= 0.1:
            self.notes.append(
                f"At the limit, {there.extrapolated:.0%} of the engine's time goes to steps larger "
                "than any that were seen. History from a busier time would narrow the range."
            )
        # Steps that are slower by some factor are the same as traffic that is that much faster,
        # with targets that much tighter.
        misfit = self.replayer.model.misfit
        doubt = 1 + self._doubt(variant) + misfit + (_DOUBT_PER_DOUBLING + misfit) * there.reach
        missed, judged = 1 - wanted, len(there.strains)
        luck = min(1 + 2 / math.sqrt(max(judged * missed, 1e-9)), 3)
        low = lasting.find(1 - missed / luck, 1.25, 1 / doubt) / doubt
        low, high = min(low, estimate), limit.find(max(1 - missed * luck, 0), 1.25, doubt) * doubt
        if variant == self.recorded and self.actual.attainment is not None:
            if self.actual.attainment < wanted <= (self.backtest.attainment or 0):
                self.notes.append(
                    f"Only {self.actual.attainment:.1%} were really on target, for reasons that a "
                    "replay lacks. `inferpulse report` has them."
                )
            low, high = (
                (min(low, 1), high) if self.actual.attainment < wanted else (low, max(high, 1))
            )
        if there.reach > MAX_REACH or estimate >= HIGHEST_SCALE:
            self.notes.append("The limit lies too far beyond anything that this node has done.")
            return MaxScale()
        return MaxScale(estimate, low, max(high, brief) if brief < HIGHEST_SCALE else None)

    def _doubt(self, variant: Variant) -> float:
        """As a share of step times."""
        error, doubt = max(self._errors.values(), default=0), _LEAST_DOUBT
        if error > 0.1:
            self.notes.append(f"The backtest is {error:.0%} off, which widens the range.")
        if lacking := list(variant.not_modelled()):
            self.notes.append(f"The model lacks {', '.join(lacking)}, which widens the range.")
            doubt += _DOUBT_IF_NOT_MODELLED
        guessed = sum(one.is_guessed for one in self.traffic.arrivals) / len(self.demand)
        if guessed >= 0.05:
            self.notes.append(
                f"{guessed:.0%} of the requests were not completed, and take their sizes from like "
                "ones. A retry counts as another request."
            )
        return doubt + error + guessed / 4

    @cached_property
    def _errors(self) -> dict[str, float]:
        """Of the backtest. In overload, a small error in the steps is a large one in the waits."""
        measures = {"median time per token": "time_per_output_token_s"}
        if not self._both_overloaded:
            measures["median total time"] = "duration_s"
        pairs = {
            name: (self.backtest.percentile(measure, 50), self.actual.percentile(measure, 50))
            for name, measure in measures.items()
        }
        return {name: abs(ours / real - 1) for name, (ours, real) in pairs.items() if ours and real}

    @cached_property
    def _missed_shares(self) -> tuple[float, float]:
        shares = (one.misses / max(len(one.strains), 1) for one in (self.backtest, self.actual))
        return next(shares), next(shares)

    @property
    def _both_overloaded(self) -> bool:
        less, more = sorted(self._missed_shares)
        return less >= 0.05 and less >= more / 3

    @cached_property
    def _slow_request_s(self) -> float:
        return self.actual.percentile("duration_s", 90) or 0

    def _repeats(self, traffic: Traffic, scale: float) -> int:
        targets = (one.request.demand.first_token_target_s or 0 for one in traffic.demand)
        wanted_s = max(_LASTING * max(self._slow_request_s, *targets), _LASTING_S)
        most = max(_MAX_REPEATED // len(traffic.demand), 1)
        return min(math.ceil(wanted_s * scale / traffic.seconds), most)

    def _stretch(self, count: int) -> Traffic:
        if (count := min(count, len(self.demand))) not in self._stretches:
            demand = _usable_stretch(self.demand, count)
            self._stretches[count] = Traffic(demand, self.replayer.recorded.shape)
        return self._stretches[count]

    def _with_best_pipeline(self, variant: Variant) -> Variant:
        """No flag says for sure whether an engine overlaps its steps, but first tokens show it. The
        latency that is left is fitted too, on the requests that waited least."""
        traffic, fits = self._stretch(_FITTED_REQUESTS), list[tuple[float, int, float, Variant]]()
        real = [one.request.ttft_s if is_whole(one.request) else None for one in traffic.demand]
        for pipeline in get_args(Pipeline):
            tried = variant._replace(shape=variant.shape._replace(pipeline=pipeline))
            ours = (one.ttft_s for one in self.replayer.run(traffic.arrivals, tried, 1).results)
            pairs = sorted((a, b) for a, b in zip(real, ours, strict=True) if a and b)
            quick = sorted(pairs, key=sum)[: len(pairs) // 2 + 1]
            latency_s = statistics.median(a - b for a, b in quick) if quick else 0
            latency_s = min(max(latency_s, 0), MAX_LATENCY_S)
            error = sum(min(abs(math.log((b + latency_s) / a)), 0.5) for a, b in pairs)
            error *= 1 if pipeline == variant.shape.pipeline else _CLEARLY_BETTER
            fits.append((error, len(fits), latency_s, tried))
        _, _, self.replayer.latency_s, best = min(fits)
        return best


def _usable_stretch(demand: Sequence[Recorded], count: int) -> Sequence[Recorded]:
    stretch = busiest(demand, count)
    return stretch if any(is_whole(one.request) for one in stretch) else demand


def _sample_size(variant: Variant) -> int:
    return max(round(SEARCHED[_gate_of(variant)] * _SAMPLE_SHARE), _FITTED_REQUESTS)


def _gate_of(variant: Variant) -> str:
    settings = variant.settings
    if settings.get("admission") == "adaptive":
        return "adaptive"
    has_limit = settings.get("max_concurrent") or settings.get("max_kv_usage")
    return (
        "fixed" if has_limit or any(t.max_concurrent for t in variant.tenants.values()) else "none"
    )


def _with_seen_steps(variant: Variant, steps: list[StepTotal], demand: list[Recorded]) -> Variant:
    """Speculation shows in the steps, and so does whether an engine of another make mixes them."""
    shape, decodes = variant.shape, [one for one in steps if not one.prefills]
    tokens = round(sum(t.tokens for t in decodes) / max(sum(t.sequences for t in decodes), 1))
    if tokens > 1:
        outputs = sum(max((one.request.output_tokens or 0) - 1, 0) for one in demand)
        computed = tokens * sum(one.sequences - one.prefills for one in steps)
        kept = min(max(outputs / computed, 1 / tokens), 1)
        shape = shape._replace(tokens_per_step=tokens, kept_share=kept)
    if not variant.setup.flags and any(one.sequences > one.steps for one in decodes):
        shape = shape._replace(mixes_prompts=any(t.prefills and t.context for t in steps))
    return variant._replace(shape=shape)
