"""A replay at the recorded load, held against what really happened."""

import statistics
from collections.abc import Sequence
from typing import Any

from inferpulse.schema.runs import RecordedRequest
from inferpulse_app.planning.replay import Replay, Result

# A backtest that is further off withholds the answer.
MAX_ERROR, MAX_UNEXPLAINED_MISSES = 0.25, 0.1
# A first token's error counts as a share of this, of its target, or of itself, whichever is most.
# It weighs less than the others, since a queue turns a small error in the steps into a large one.
_NOTICEABLE_S, _FIRST_TOKEN_WEIGHT = 0.25, 0.25
_OVERLOADED = 0.05


class Backtest:
    """It leaves out the requests whose ends no replay could have: those that failed, were still
    running, or came while the node took none."""

    def __init__(self, requests: Sequence[RecordedRequest], replay: Replay) -> None:
        pairs = [
            pair for pair in zip(requests, replay.results, strict=True) if _is_modelled(pair[0])
        ]
        self.actual = Replay([Result.recorded(request) for request, _ in pairs])
        self.predicted = Replay([result for _, result in pairs])
        self._missed = [
            one.misses / max(len(one.strains), 1) for one in (self.actual, self.predicted)
        ]
        # Then the waits say little of the steps.
        self._are_both_overloaded = min(self._missed) >= max(_OVERLOADED, max(self._missed) / 3)
        self._errors = {"median time per token": self._error("time_per_output_token_s", 50)}
        if not self._are_both_overloaded:
            target_s = statistics.median(one.demand.first_token_target_s or 0 for one in requests)
            first_token = self._error("ttft_s", 90, max(target_s, _NOTICEABLE_S))
            self._errors["median total time"] = self._error("duration_s", 50)
            self._errors["p90 first-token time"] = _FIRST_TOKEN_WEIGHT * first_token

    @property
    def error(self) -> float:
        """As a share of step times."""
        return max(self._errors.values())

    @property
    def worst(self) -> str:
        """The time that is furthest off."""
        return max(self._errors, key=self._errors.__getitem__)

    @property
    def distrust(self) -> str | None:
        """Why no replay can be believed, if that is so."""
        if self.error > MAX_ERROR:
            return f"the backtest's {self.worst} is far off"
        actual, replayed = self._missed
        if abs(replayed - actual) > MAX_UNEXPLAINED_MISSES and not self._are_both_overloaded:
            return (
                f"{actual:.0%} of requests missed their targets, and {replayed:.0%} in the backtest"
            )
        return None

    def describe(self) -> dict[str, Any]:
        return {"predicted": self.predicted.describe(), "actual": self.actual.describe()}

    def _error(self, measure: str, percent: int, least_s: float = 0) -> float:
        ours, real = (one.percentile(measure, percent) for one in (self.predicted, self.actual))
        return abs(ours - real) / max(real, least_s) if ours and real else 0.0


def _is_modelled(request: RecordedRequest) -> bool:
    if request.outcome == "rejected":
        return request.reason not in ("draining", "unavailable")
    return request.outcome in ("completed", "cancelled", "timed_out")
