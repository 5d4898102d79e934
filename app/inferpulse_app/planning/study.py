"""A recording made ready for replays: its traffic, and a model of its node that fits it."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import get_args

from inferpulse.companion.analysis.steps.totals import SavedModel, steps_of
from inferpulse.schema.runs import RecordedRun, StepTotal
from inferpulse_app.planning.backtest import Backtest
from inferpulse_app.planning.limit import Limit
from inferpulse_app.planning.replay import Replay, Replayer
from inferpulse_app.planning.traffic import Recorded, Traffic, busiest, demand_of, is_whole
from inferpulse_app.planning.variant import Variant
from inferpulse_app.simulation.engine import Pipeline

# The search for a limit replays no more requests than this. A gate makes each one cost more.
SEARCHED = {"none": 36_000, "fixed": 12_000, "adaptive": 3600}
# First guesses and suggestions use this share of that, and the choice of a pipeline so many.
_SAMPLE_SHARE, _FITTED_REQUESTS = 1 / 16, 600
# A pipeline other than the one that the flags suggest must fit this many times better.
_CLEARLY_BETTER = 1.15
# More than this outside the engine's steps is no overhead, but something that the model lacks.
MAX_LATENCY_S = 0.05
# Traffic has lasted once it has come for this many times its slow requests' time, and this long.
_LASTING, _LASTING_S, _MAX_REPEATED = 15, 30.0, 5000


class CannotReplay(Exception):
    """Its text is a sentence for the operator."""


class Study:
    """Raises `CannotReplay`. The runs have one setup."""

    def __init__(
        self,
        runs: Sequence[RecordedRun],
        on_progress: Callable[[int], None],
        *,
        is_brief: bool = False,
    ) -> None:
        """A brief one keeps only a sample of a large recording."""
        self.demand, steps, setup = demand_of(runs), steps_of(runs), runs[-1].setup
        if setup is None or not steps:
            raise CannotReplay(
                "This history has none of the engine's steps. A replay needs an engine with its "
                "scheduler hooks on: see `inferpulse doctor`."
            )
        if not any(is_whole(one.request) for one in self.demand):
            raise CannotReplay("No request in this history was completed, so none can be replayed.")
        ranks = 1 + max(one.request.demand.rank for one in self.demand)
        variant = _with_seen_steps(Variant.recorded(setup, ranks), steps, self.demand)
        if is_brief:
            self.demand = list(_usable_stretch(self.demand, _sample_size(variant)))
        self.replayer = Replayer(SavedModel(steps), variant, on_progress)
        self.traffic = Traffic(self.demand, variant.shape)
        self._stretches = {len(self.demand): self.traffic}
        self.recorded = self._with_best_pipeline(variant)

    @cached_property
    def as_recorded(self) -> Replay:
        return self.replayer.run(self.traffic.arrivals, self.recorded, 1)

    @cached_property
    def backtest(self) -> Backtest:
        return Backtest([one.request for one in self.demand], self.as_recorded)

    def replay(self, variant: Variant, scale: float, traffic: Traffic | None = None) -> Replay:
        traffic = traffic or self.traffic
        if (traffic, variant, scale) == (self.traffic, self.recorded, 1):
            return self.as_recorded
        return self.replayer.run(traffic.arrivals, variant, scale)

    def searched(self, variant: Variant) -> Traffic:
        """All the traffic, or its busiest stretch if that would take too long."""
        return self._stretch(SEARCHED[_gate_of(variant)])

    def sample(self, variant: Variant) -> Traffic:
        return self._stretch(_sample_size(variant))

    def limit_of(self, traffic: Traffic, variant: Variant, guess: float = 1.0) -> Limit:
        limit = Limit(lambda scale: self.replayer.run(traffic.arrivals, variant, scale), guess)
        if traffic is self.traffic and variant == self.recorded:
            limit.replays[1] = self.as_recorded
        return limit

    def lasting_limit(self, traffic: Traffic, variant: Variant, guess: float = 1.0) -> Limit:
        """As if the traffic went on. A short stretch ends before its queue has had time to grow."""

        def replay_at(scale: float) -> Replay:
            arrivals = traffic.repeated(self.count_repeats(traffic, scale))
            return self.replayer.run(arrivals, variant, scale)

        return Limit(replay_at, guess)

    def alone(self, traffic: Traffic, variant: Variant) -> Replay:
        """Each request on an idle node."""
        targets = {name: value for name, value in variant.settings.items() if "target" in name}
        return self.replayer.run(traffic.arrivals, variant._replace(settings=targets), 1e-5)

    def count_repeats(self, traffic: Traffic, scale: float) -> int:
        """How often it must come at that speed, to have lasted."""
        slow_s = self.backtest.actual.percentile("duration_s", 90) or 0
        targets = (one.request.demand.first_token_target_s or 0 for one in traffic.demand)
        wanted_s = max(_LASTING * max(slow_s, *targets), _LASTING_S)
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
