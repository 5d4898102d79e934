"""Predicts a request's wait here and its time in the engine, and learns from how they turn out."""

import bisect
import itertools
import math
import statistics
from collections import deque
from collections.abc import Sequence

from inferpulse.server.admission.adaptive.admitted import AdmittedRequests, Ending
from inferpulse.server.admission.adaptive.step_times import StepTimes

_SAMPLES = 15
_ERROR_SAMPLES = 200


class RecentMedian:
    def __init__(self, initial: float, samples: int = _SAMPLES) -> None:
        self.value = initial
        self._samples = deque([initial] * 2, maxlen=samples)

    def add(self, sample: float) -> None:
        self._samples.append(sample)
        self.value = statistics.median(self._samples)


class PredictionError:
    def __init__(self) -> None:
        self._errors: deque[float] = deque(maxlen=_ERROR_SAMPLES)

    def add(self, predicted_s: float, actual_s: float) -> None:
        if actual_s > 0:
            self._errors.append(abs(predicted_s / actual_s - 1))

    @property
    def median(self) -> float | None:
        return statistics.median(self._errors) if self._errors else None


class Turnover:
    """When running requests will make room. Better priorities' are left out: the room that they
    free is kept for their own next ones."""

    def __init__(self, endings: Sequence[Ending], band: int) -> None:
        own = [ending for ending in endings if ending.band >= band] or endings
        self._tokens_left = [ending.tokens_left for ending in own]
        self._slots = list(itertools.accumulate(ending.sequences for ending in own))
        self._kv = list(itertools.accumulate(e.held + e.sequences * e.tokens_left for e in own))

    def wait_s(self, slots: float, kv_tokens: float, token_s: float, holding_s: float) -> float:
        """Until that much has come free, where a request holds its room for `holding_s`."""
        wait_s = 0.0
        for wanted, freed in ((slots, self._slots), (kv_tokens, self._kv)):
            if wanted <= 0 or not freed:
                continue
            # Those that start meanwhile end too, which the list of endings does not show.
            at_mean_rate = self._tokens_left[0] * token_s
            at_mean_rate += max(wanted - freed[0], 0) / freed[-1] * holding_s
            place = bisect.bisect_left(freed, wanted)
            listed = self._tokens_left[place] * token_s if place < len(freed) else math.inf
            wait_s = max(wait_s, min(listed, at_mean_rate))
        return wait_s


def prefill_backlog_s(
    admitted: AdmittedRequests, times: StepTimes, step_s: float, now: float
) -> float:
    """Until the prompts that have been released are out of a newcomer's way."""
    seconds, began = 0.0, math.inf
    for starting in admitted.starting.values():
        seconds += starting.blocking_s
        if starting.blocking_s == starting.prefill_s:
            seconds += (times.steps_for(starting.tokens) - 1) * step_s
        if starting.scheduled_at is not None and times.ranks == 1:
            began = min(began, starting.scheduled_at)
    # A step can be scheduled while the one before it still runs.
    done_s = now - max(began, admitted.last_first_token_at) if began < math.inf else 0
    return max(seconds - done_s, 0)
