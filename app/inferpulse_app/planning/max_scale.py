"""The most of some traffic that stays on target, with a range that holds each doubt about it."""

import math
from typing import NamedTuple

from inferpulse.schema.runs import LEAST_REQUESTS
from inferpulse_app.planning.limit import HIGHEST_SCALE, LOWEST_SCALE, Limit
from inferpulse_app.planning.replay import Replay
from inferpulse_app.planning.study import Study
from inferpulse_app.planning.traffic import Traffic
from inferpulse_app.planning.variant import Variant

# A replay whose steps are on average this many doublings larger than any seen is not believed.
MAX_REACH = 3.0
TOO_FAR = "The limit lies too far beyond anything that this node has done."
# The doubt about step times: always, for each such doubling, and if something is not modelled.
_LEAST_DOUBT, _DOUBT_PER_DOUBLING, _DOUBT_IF_NOT_MODELLED = 0.03, 0.05, 0.15
# The ends of a range are searched for only this finely.
_ROUGHLY = 1.25


class MaxScale(NamedTuple):
    estimate: float | None = None
    low: float | None = None
    high: float | None = None


def find_max_scale(
    study: Study, variant: Variant, attainment: float, notes: list[str]
) -> tuple[MaxScale, Limit]:
    """With the replays that it came from. It adds its reasons to `notes`."""
    traffic, sample, guess = study.searched(variant), study.sample(variant), 1.0
    if sample is not traffic:
        guess = max(study.limit_of(sample, variant).find(attainment, _ROUGHLY), LOWEST_SCALE)
    limit = study.limit_of(traffic, variant, guess)
    first = limit.at(guess)
    if len(first.strains) < LEAST_REQUESTS:
        notes.append(
            f"There is too little history: {len(first.strains)} requests had a target, and it "
            f"takes {LEAST_REQUESTS}."
        )
        return MaxScale(), limit
    if (first.attainment or 0) < attainment:
        best = study.alone(traffic, variant).attainment or 0
        if best < attainment:
            notes.append(f"Even alone on an idle node, {1 - best:.1%} would miss their targets.")
            return MaxScale(0.0, 0.0, 0.0), limit
    return _with_range(study, traffic, variant, limit, attainment, notes), limit


def _with_range(
    study: Study, traffic: Traffic, variant: Variant, limit: Limit, wanted: float, notes: list[str]
) -> MaxScale:
    estimate, lasting = limit.find(wanted), limit
    if estimate and study.count_repeats(traffic, estimate) > 1:
        lasting = study.lasting_limit(traffic, variant, estimate)
        longer = lasting.find(wanted)
        if longer < estimate / 1.1:
            notes.append(
                "There is little history, so a replay ends before its queue has grown. If the "
                f"traffic went on, the limit would be {longer:.3g} times."
            )
        if longer < estimate / 1.5:
            estimate, limit = longer, lasting
    there = limit.nearest(estimate or LOWEST_SCALE)
    if there.reach > MAX_REACH or estimate >= HIGHEST_SCALE:
        notes.append(TOO_FAR)
        return MaxScale()
    # Steps that are slower by some factor are the same as traffic that is that much faster, with
    # targets that much tighter. And few requests show a small share of misses only roughly.
    doubt, missed = 1 + _doubt(study, variant, there, notes), 1 - wanted
    luck = min(1 + 2 / math.sqrt(max(len(there.strains) * missed, 1e-9)), 3)
    low = min(lasting.find(1 - missed / luck, _ROUGHLY, 1 / doubt) / doubt, estimate)
    high = max(limit.find(max(1 - missed * luck, 0), _ROUGHLY, doubt) * doubt, estimate)
    actual, replayed = study.backtest.actual.attainment, study.backtest.predicted.attainment
    if variant == study.recorded and actual is not None:
        low, high = (min(low, 1), high) if actual < wanted else (low, max(high, 1))
        if actual < wanted <= (replayed or 0):
            notes.append(
                f"Only {actual:.1%} were really on target, for reasons that a replay lacks. "
                "`inferpulse report` has them."
            )
    return MaxScale(estimate, low, high)


def _doubt(study: Study, variant: Variant, there: Replay, notes: list[str]) -> float:
    """As a share of the step times in that replay."""
    backtest, misfit = study.backtest, study.replayer.model.misfit
    doubt = _LEAST_DOUBT + backtest.error + misfit + (_DOUBT_PER_DOUBLING + misfit) * there.reach
    if backtest.error > 0.1:
        notes.append(f"The backtest's {backtest.worst} is off, which widens the range.")
    if there.extrapolated >= 0.1:
        notes.append(
            f"At the limit, {there.extrapolated:.0%} of the engine's time goes to steps larger "
            "than any that were seen. History from a busier time would narrow the range."
        )
    if lacking := list(variant.not_modelled()):
        notes.append(f"The model lacks {', '.join(lacking)}, which widens the range.")
        doubt += _DOUBT_IF_NOT_MODELLED
    guessed = sum(one.is_guessed for one in study.traffic.arrivals) / len(study.demand)
    if guessed >= 0.05:
        notes.append(
            f"{guessed:.0%} of the requests were not completed, and take their sizes from like "
            "ones. A retry counts as another request."
        )
    return doubt + guessed / 4
