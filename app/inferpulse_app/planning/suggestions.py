"""Tries the usual changes of flags and settings in replays, and ranks those that help."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from inferpulse_app.planning.max_scale import MAX_REACH
from inferpulse_app.planning.replay import Replay
from inferpulse_app.planning.study import Study
from inferpulse_app.planning.traffic import Traffic
from inferpulse_app.planning.variant import Variant

MAX_SUGGESTIONS = 3
# A change must end this share of the misses, and so many. With no targets, it must take this
# share off one time, and add no more than the last figure to another.
_LEAST_GAIN, _LEAST_MISSES, _MOST_LOSS = 0.2, 2, 0.1
_CLEARLY = 0.05
_SMALLEST_STEP, _USUAL_CHUNK = 256, 512
_TIMES = {"ttft_s": 90, "time_per_output_token_s": 99, "duration_s": 50}
_TIME_NAMES = {
    "ttft_s": "the p90 first-token time",
    "time_per_output_token_s": "the p99 time per token",
    "duration_s": "the median total time",
}


class Change(NamedTuple):
    # As `--set` takes them, but for `replicas`.
    name: str
    value: int | str
    now: int | str | None

    def apply(self, variant: Variant) -> Variant:
        if self.name == "replicas":
            return variant._replace(replicas=int(self.value))
        return variant.changed(f"{self.name}={self.value}")

    def __str__(self) -> str:
        if self.name == "replicas":
            return f"Run {self.value} replicas (now {self.now})"
        if self.name == "kv-capacity-tokens":
            return f"Give the KV cache room for {self.value:,} tokens (now {self.now:,})"
        name = f"--{self.name}" if "-" in self.name else self.name
        if self.value == "true":
            return f"Set {name} (now off)"
        return f"Set {name} to {self.value} (now {self.now or 'off'})"


class Suggestion(NamedTuple):
    change: Change
    # The multiple of the traffic at which it was tried.
    scale: float
    before: Replay
    after: Replay
    # It was tried on the busiest stretch only.
    is_of_stretch: bool

    @property
    def gain(self) -> float:
        if self.before.strains:
            ended = self.before.misses - self.after.misses
            is_real = ended >= _LEAST_MISSES and self.after.attainment is not None
            return ended / self.before.misses if is_real else 0
        gains = self._time_gains().values()
        is_harmless = min(gains, default=0) >= -_MOST_LOSS
        return max(gains, default=0) if is_harmless and self._refuses_no_more() else 0

    @property
    def effect(self) -> str:
        return ("in the busiest stretch, " if self.is_of_stretch else "") + self._describe_gain()

    def _describe_gain(self) -> str:
        if self.before.strains:
            shares = (
                f"{int((one.attainment or 0) * 1000) / 10:g}%" for one in (self.after, self.before)
            )
            return "{} of requests would be on target, up from {}".format(*shares)
        measure, gain = max(self._time_gains().items(), key=lambda item: item[1])
        return f"{_TIME_NAMES[measure]} would be {gain:.0%} lower"

    def describe(self) -> dict[str, Any]:
        before, after = (one.describe() for one in (self.before, self.after))
        del before["tenants"], after["tenants"]
        about = {**self.change._asdict(), "text": str(self.change), "effect": self.effect}
        return {**about, "scale": round(self.scale, 3), "before": before, "predicted": after}

    def _time_gains(self) -> dict[str, float]:
        times = {
            measure: (self.before.percentile(measure, p), self.after.percentile(measure, p))
            for measure, p in _TIMES.items()
        }
        return {measure: 1 - new / old for measure, (old, new) in times.items() if old and new}

    def _refuses_no_more(self) -> bool:
        before, after = (
            sum(r.was_refused for r in one.results) for one in (self.before, self.after)
        )
        return after <= before


def suggest(study: Study, variant: Variant, scale: float, replicas: int) -> list[Suggestion]:
    """The best first. A further replica costs most, so it is last."""
    changes = [*_changes(variant), Change("replicas", replicas + 1, replicas)]
    sample, searched = study.sample(variant), study.searched(variant)
    found = _best_of(study, sample, variant, scale, changes)
    # A sample is good enough to choose by, but its figures are not those of the rest of the plan.
    is_cheap = all(one.change.name != "admission" for one in found)
    if found and is_cheap and sample is not searched and searched is study.traffic:
        return _best_of(study, searched, variant, scale, [one.change for one in found])
    return found


def _best_of(
    study: Study, traffic: Traffic, variant: Variant, scale: float, changes: list[Change]
) -> list[Suggestion]:
    before, best = study.replay(variant, scale, traffic), dict[str, Suggestion]()
    if before.strains and before.misses < _LEAST_MISSES:
        return []
    for change in changes:
        after = study.replay(change.apply(variant), scale, traffic)
        tried = Suggestion(change, scale, before, after, traffic is not study.traffic)
        # Of two values for one flag, the bolder has to be clearly better.
        wanted = best[change.name].gain + _CLEARLY if change.name in best else _LEAST_GAIN
        if after.reach <= MAX_REACH and tried.gain >= wanted:
            best[change.name] = tried
    more_replicas = [best.pop("replicas")] if "replicas" in best else []
    ranked = sorted(best.values(), key=lambda one: -one.gain)
    return ranked[: MAX_SUGGESTIONS - len(more_replicas)] + more_replicas


def _changes(variant: Variant) -> Iterator[Change]:
    def multiples(field: str, *factors: float, least: int = 1) -> Iterator[Change]:
        if (flag := variant.flag_for(field)) and (now := variant.value_of(field)):
            yield from (Change(flag, int(now * f), now) for f in factors if now * f >= least)

    shape, settings = variant.shape, variant.settings
    yield from multiples("slots", 2, 4, 0.5)
    yield from multiples("step_tokens", 0.25, 2, least=max(_SMALLEST_STEP, shape.slots))
    yield from multiples("chunk_tokens", 0.5, 4, least=_SMALLEST_STEP)
    if (
        (flag := variant.flag_for("chunk_tokens"))
        and variant.setup.flags
        and not shape.chunk_tokens
    ):
        yield Change(flag, _USUAL_CHUNK, None)
    if (flag := variant.flag_for("mixes_prompts")) and not shape.mixes_prompts:
        yield Change(flag, "true", None)
    yield from multiples("kv_tokens", 2)
    if most := settings.get("max_concurrent"):
        yield Change("max_concurrent", 2 * most, most)
        if settings.get("admission") != "adaptive":
            queue = settings.get("max_queue", 0)
            yield Change("max_queue", max(2 * queue, most), str(queue))
    has_priorities = len({"normal", *(one.priority for one in variant.tenants.values())}) > 1
    if has_priorities and settings.get("admission") != "adaptive":
        yield Change("admission", "adaptive", "fixed")
