"""Learns, from one engine's own steps, how long a step of a given make-up should take."""

import math
import statistics
from collections import OrderedDict, deque
from typing import NamedTuple

from inferpulse.schema.step_model import Curve, FittedModel, Work

MAX_BUCKETS = 256
SAMPLES_PER_BUCKET = 7
# A bucket with this many samples is trusted over the curve.
KNOWN_SAMPLES = 3
# A full bucket takes a sample only this often, so that a brief slowdown cannot replace them all.
RESAMPLE_S = 1.0
REFIT_S = 5.0
# A step is a pause if it is this much longer than the most that its work explains.
PAUSE_S = 0.05
# Steps of one bucket that have all been too slow for this long are the new normal.
LASTING_S = 30.0
ERROR_STEPS = 1000

_LEAST_TOLERANCE = 0.3
_RANGE_MARGIN = 1.5
# Times, or counts, that differ by no more than this share are alike.
_NEAR = 0.1
# A step moves the drift by its share of this time, within those rates.
_DRIFT_S = 0.15
_LEAST_DRIFT_RATE, _MOST_DRIFT_RATE = 0.2, 0.6
# More drift than this may be the curve's own error.
_LARGE_DRIFT = 0.1


class Estimate(NamedTuple):
    # The step without its prompts.
    decode_s: float
    expected_s: float
    # The most that its work explains.
    limit_s: float
    # False if no step like it has been seen, so that `expected_s` is only an extrapolation.
    in_range: bool


class _Bucket:
    __slots__ = ("correction", "sampled_at", "samples", "slow", "slow_since")

    def __init__(self) -> None:
        self.samples: deque[tuple[Work, float]] = deque(maxlen=SAMPLES_PER_BUCKET)
        self.sampled_at = -math.inf
        # Measured time over the curve's, which lets the model follow shapes that the curve lacks.
        self.correction = 1.0
        # The latest steps, while they are all too slow.
        self.slow: deque[tuple[Work, float]] = deque(maxlen=KNOWN_SAMPLES)
        self.slow_since = 0.0


class StepTimeModel:
    """Pure: times come with the steps."""

    def __init__(self) -> None:
        self.curve = Curve()
        self._buckets: OrderedDict[tuple[int, ...], _Bucket] = OrderedDict()
        # Of each count, the most in any step that was fitted.
        self.largest = Work()
        # Recent decode steps over what the buckets say, as the host's load comes and goes.
        self._drift = 1.0
        self._last_decode: Work | None = None
        self._fits = self._scored = 0
        self._fitted_at = -math.inf
        self._has_new_samples = self._was_surprised = False
        self._error = 0.0

    @property
    def error(self) -> float | None:
        """The mean relative error of recent predictions, each made before its step was learnt."""
        return self._error if self._scored else None

    def predict(self, work: Work) -> float | None:
        """`None` until a step has been learnt."""
        return self._predict(work, self._buckets.get(work.bucket)) if self._fits else None

    def fitted(self) -> FittedModel:
        drift = 0.0 if self._last_decode is None or not self._fits else self._drift
        corrections = {key: bucket.correction for key, bucket in self._buckets.items()}
        return FittedModel(self.curve, self.largest, drift, corrections)

    def estimate(self, work: Work, decode: Work, *, with_drift: bool = True) -> Estimate:
        """`decode` is the part of `work` that is not prompts."""
        if not self._fits:
            return Estimate(0.0, 0.0, math.inf, False)
        bucket = self._buckets.get(work.bucket)
        expected = decode_s = self._predict(work, bucket)
        if work.prefills:
            decode_s = min((decode.sequences and self.predict(decode)) or 0.0, expected)
        prefill_s = expected - decode_s
        decode_s *= self._drift if with_drift else 1
        expected = decode_s + prefill_s
        tolerance = 1 + max(_LEAST_TOLERANCE, 4 * self._error)
        if bucket is not None and len(bucket.samples) >= KNOWN_SAMPLES:
            return Estimate(decode_s, expected, expected * tolerance, True)
        bound = self._bound(work)
        if any(n > _RANGE_MARGIN * most for n, most in zip(work[:4], self.largest, strict=False)):
            return Estimate(min(decode_s, bound), min(expected, bound), bound, False)
        limit = (decode_s + _RANGE_MARGIN * prefill_s) * tolerance
        return Estimate(min(decode_s, bound), min(expected, bound), min(limit, bound), True)

    def learn(self, work: Work, seconds: float, estimate: Estimate, now: float) -> None:
        if seconds <= 0:
            return
        bucket = self._bucket_for(work)
        if seconds > estimate.limit_s + PAUSE_S:
            if not _is_lasting(bucket, work, seconds, now):
                return
            # Only the steps that agree with this one stay, so that they soon outvote the curve.
            agreeing = [s for s in (*bucket.samples, *bucket.slow) if _is_near(s[1], seconds)]
            bucket.samples = deque(agreeing[:-1], SAMPLES_PER_BUCKET)
            self._was_surprised, bucket.sampled_at = True, -math.inf
        elif self._fits:
            self._score(work, seconds, estimate)
        bucket.slow.clear()
        if len(bucket.samples) < SAMPLES_PER_BUCKET or now - bucket.sampled_at >= RESAMPLE_S:
            is_new = len(bucket.samples) < KNOWN_SAMPLES
            self._was_surprised |= is_new and abs(seconds - estimate.expected_s) > 0.05 * seconds
            self._has_new_samples, bucket.sampled_at = True, now
            bucket.samples.append((work, seconds))
        # The first fits come quickly. Later ones are spaced out, to bound their cost.
        is_off = self._was_surprised or abs(self._drift - 1) > _LARGE_DRIFT
        wait = min(0.01 * self._fits, 1.0) if is_off else REFIT_S
        if self._has_new_samples and now - self._fitted_at >= wait:
            self._fit(now)

    def _predict(self, work: Work, bucket: _Bucket | None) -> float:
        return self.curve.seconds(work) * (1 if bucket is None else bucket.correction)

    def _bound(self, work: Work) -> float:
        """For a step of a new kind: n times the work takes no more than n times as long. It is
        doubled, since `size` is rough."""
        seen = (bucket.samples[-1] for bucket in self._buckets.values() if bucket.samples)
        bounds = (seconds * _times_larger(work, other) for other, seconds in seen)
        return 2 * min(bounds, default=math.inf)

    def _bucket_for(self, work: Work) -> _Bucket:
        key = work.bucket
        if (bucket := self._buckets.get(key)) is not None:
            self._buckets.move_to_end(key)
            return bucket
        if len(self._buckets) >= MAX_BUCKETS:
            self._buckets.popitem(last=False)
        bucket = self._buckets[key] = _Bucket()
        return bucket

    def _score(self, work: Work, seconds: float, estimate: Estimate) -> None:
        self._scored += 1
        error = min(abs(estimate.expected_s - seconds) / seconds, 1)
        self._error += (error - self._error) / min(self._scored, ERROR_STEPS)
        if not work.prefills and estimate.in_range and estimate.expected_s > 0:
            # Limited, so that it follows the median and not the slow outliers.
            most = min(max(3 * self._error, 0.1), _LEAST_TOLERANCE)
            off = min(max(seconds / estimate.expected_s - 1, -most), most)
            rate = min(max(seconds / _DRIFT_S, _LEAST_DRIFT_RATE), _MOST_DRIFT_RATE)
            self._last_decode = work
            self._scale_drift(1 + rate * off)

    def _scale_drift(self, factor: float) -> None:
        self._drift = min(max(self._drift * factor, 0.25), 4)

    def _fit(self, now: float) -> None:
        from inferpulse.companion.analysis.steps.fitting import fit_curve

        buckets, latest = self._buckets.values(), self._last_decode
        before = None if latest is None else self.predict(latest)
        samples = [sample for bucket in buckets for sample in bucket.samples]
        self.curve, ratios = fit_curve(samples)
        start = 0
        for bucket in buckets:
            own = ratios[start : (start := start + len(bucket.samples))]
            bucket.correction = statistics.median_low(own) if len(own) >= KNOWN_SAMPLES else 1.0
        self.largest = Work(*map(max, zip(*(work for work, _ in samples), strict=True)))
        self._fits += 1
        # What the new curve has learnt is no longer drift.
        if latest is not None and before and (after := self.predict(latest)):
            self._scale_drift(before / after)
        self._fitted_at, self._has_new_samples, self._was_surprised = now, False, False


def _is_lasting(bucket: _Bucket, work: Work, seconds: float, now: float) -> bool:
    """Notes a step that was too slow. Two in a row, where nothing was known, are no pause. Nor are
    prompts that keep taking one time, if the bucket knows only others of another make-up."""
    if not bucket.slow:
        bucket.slow_since = now
    bucket.slow.append((work, seconds))
    times = [took for _, took in bucket.samples]
    if times and _is_near(statistics.median_low(times), seconds):
        return True  # the curve has yet to follow the samples
    if len(times) < KNOWN_SAMPLES:
        return len(bucket.slow) >= 2
    if len(bucket.slow) < KNOWN_SAMPLES:
        return False
    is_new = not any(all(map(_is_near, work, other)) for other, _ in bucket.samples)
    is_steady = all(_is_near(took, seconds) for _, took in bucket.slow)
    return (work.prefills > 0 and is_new and is_steady) or now - bucket.slow_since >= LASTING_S


def _times_larger(work: Work, other: Work) -> float:
    """A short chunk after a long context has a large `size`, but may take little time."""
    in_tokens = work.tokens / other.tokens if other.prefills and other.tokens else 1
    return max(work.size / other.size, in_tokens, 1)


def _is_near(one: float, other: float) -> bool:
    return abs(one - other) <= _NEAR * max(one, other)
