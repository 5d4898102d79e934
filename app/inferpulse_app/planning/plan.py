"""The answer of `inferpulse plan`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from inferpulse.schema.runs import RecordedRun
from inferpulse_app.planning.limit import Limit
from inferpulse_app.planning.max_scale import MaxScale, find_max_scale
from inferpulse_app.planning.replay import Replay
from inferpulse_app.planning.study import Study
from inferpulse_app.planning.suggestions import suggest
from inferpulse_app.planning.traffic import Recorded
from inferpulse_app.planning.variant import BadChange, Variant

# A node that is on target is tried with changes at this multiple of its limit.
_PAST_THE_LIMIT = 1.25


class Question(NamedTuple):
    scale: float = 1.0
    changes: Sequence[str] = ()
    replicas: int | None = None
    attainment: float = 0.99


def make_plan(
    runs: Sequence[RecordedRun], question: Question, on_progress: Callable[[int], None]
) -> dict[str, Any]:
    """As `--json` prints it. Raises `CannotReplay` or `BadChange`."""
    if setup := runs[-1].setup:  # a mistake in one is told before any replay
        _changed(Variant.recorded(setup, 1), question)
    study = Study(runs, on_progress)
    variant, recorded_replicas = _changed(study.recorded, question), _count_replicas(runs)
    if question.replicas not in (None, recorded_replicas):
        variant = variant._replace(replicas=question.replicas)
    notes = _check_cache(study, variant)
    answer: dict[str, Any] = {
        "predicted": None,
        "max_scale": MaxScale()._asdict(),
        "backtest": study.backtest.describe(),
        "extrapolated": None,
        "suggestions": [],
        "notes": notes,
        "withheld": True,
        "scale": question.scale,
        "attainment": question.attainment,
        "replicas": question.replicas or recorded_replicas,
        "range": _range_of(study.demand),
    }
    if study.backtest.distrust is not None:
        notes.append(f"The answer is withheld, since {study.backtest.distrust}.")
        return answer
    predicted = study.replay(variant, question.scale)
    answer |= {"predicted": predicted.describe(), "extrapolated": round(predicted.extrapolated, 4)}
    if predicted.extrapolated >= 0.1:
        notes.append(
            f"In the prediction, {predicted.extrapolated:.0%} of the engine's time goes to steps "
            "larger than any that were seen."
        )
    tried_at, answer["withheld"] = question.scale, False
    if predicted.strains:
        found, limit = find_max_scale(study, variant, question.attainment, notes)
        answer["max_scale"] = {name: n and round(n, 3) for name, n in found._asdict().items()}
        answer["withheld"] = found.estimate is None
        if found.estimate is not None:
            answer["max_scale"] |= _describe_limit(study, variant, limit, question.attainment)
            if (predicted.attainment or 0) >= question.attainment:
                tried_at = max(found.estimate * _PAST_THE_LIMIT, question.scale)
    else:
        notes.append(
            "No request had a target, so there is no limit to find. Give one, as in "
            "--set first_token_target=1s."
        )
    if not answer["withheld"]:
        found_changes = suggest(study, variant, tried_at, answer["replicas"])
        answer["suggestions"] = [one.describe() for one in found_changes]
    return answer


def _changed(variant: Variant, question: Question) -> Variant:
    for change in question.changes:
        variant = variant.changed(change)
    return variant


def _check_cache(study: Study, variant: Variant) -> list[str]:
    """Returns what is to be said of a change to it. Raises `BadChange`."""
    shape, recorded = variant.shape, study.recorded.shape
    longest = max(one.ask.prompt_tokens // one.ask.prompts for one in study.traffic.arrivals)
    if shape.kv_tokens < min(longest, recorded.kv_tokens):
        sizes = f"{shape.kv_tokens:,} tokens could not hold the longest prompt, of {longest:,}"
        raise BadChange(f"A KV cache of {sizes}.")
    if any(one.request.demand.lookup for one in study.demand):
        return []
    if shape.caches_prefixes and not recorded.caches_prefixes:
        raise BadChange(
            "plan cannot model turning the prefix cache on: while it is off, nothing records what "
            "prompts have in common."
        )
    if shape.kv_tokens != recorded.kv_tokens and any(r.request.cached_tokens for r in study.demand):
        return ["The engine did not report on its cache, so hits are kept as they were."]
    return []


def _describe_limit(study: Study, variant: Variant, limit: Limit, wanted: float) -> dict[str, Any]:
    points = sorted(limit.replays.items())
    failing = (one for _, one in points if (one.attainment or 0) < wanted)
    tenants = next(failing, Replay([])).describe()["tenants"]
    return {
        "tenant": tenants[0]["tenant"] if tenants else None,
        "range": _range_of(study.searched(variant).demand),
        "curve": [{"scale": round(at, 3), "attainment": one.attainment} for at, one in points],
    }


def _range_of(demand: Sequence[Recorded]) -> dict[str, Any]:
    since, until = (demand[end].request.received_at for end in (0, -1))
    return {"since": since, "until": until, "requests": len(demand)}


def _count_replicas(runs: Sequence[RecordedRun]) -> int:
    """The most that had traffic at one time."""
    spans = [(r.requests[0].received_at, r.requests[-1].received_at) for r in runs if r.requests]
    return max(sum(first <= at <= last for first, last in spans) for at, _ in spans)
