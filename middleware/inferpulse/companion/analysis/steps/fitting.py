"""Fits a `Curve` to measured steps. Importing it loads numpy, so it waits for the first fit."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from inferpulse.schema.step_model import Curve, Work

Array = NDArray[np.float64]

_KNOTS = (0, *(2**power for power in range(2, 18)))
# The terms of `Curve` that come before those for tokens.
_PLAIN_TERMS = 5
# How much a change of slope is penalised. It draws a straight line where there are no samples.
_SMOOTHING = 0.05
_REWEIGHTINGS = 3
# A relative error above this counts by its size and not by its square, so outliers weigh little.
_SMALL_ERROR = 0.03


def fit_curve(samples: Sequence[tuple[Work, float]]) -> tuple[Curve, list[float]]:
    """The curve with the least relative error, and each sample's time over the curve's."""
    tokens, sequences, context, pairs, prefills = np.array([s[0] for s in samples], dtype=float).T
    seconds = np.array([sample[1] for sample in samples])
    knots = np.array([knot for knot in _KNOTS if knot * 1.25 < tokens.max()], dtype=float)
    ramps = np.clip(tokens[:, None] - knots, 0, np.append(np.diff(knots), np.inf))
    terms = np.column_stack([np.ones_like(tokens), sequences, context, pairs, prefills > 0, ramps])
    relative = terms / seconds[:, None]
    penalty = _slope_changes(knots, tokens, seconds)

    weights = np.ones_like(seconds)
    for _ in range(_REWEIGHTINGS):
        weighted = relative * weights[:, None]
        gram = np.einsum("ij,ik->jk", weighted, relative) + penalty.T @ penalty
        solution = _solve_non_negative(gram, weighted.sum(axis=0))
        fitted = np.maximum((relative * solution).sum(axis=1), 1e-9)
        weights = _SMALL_ERROR / np.maximum(np.abs(fitted - 1), _SMALL_ERROR)

    slopes = solution[_PLAIN_TERMS:]
    at_knots = itertools.accumulate((slopes[:-1] * np.diff(knots)).tolist(), initial=0.0)
    pieces = _KNOTS[: len(knots)], tuple(at_knots), tuple(slopes.tolist())
    return Curve._make((*solution[:_PLAIN_TERMS].tolist(), *pieces)), (1 / fitted).tolist()


def fit_growth(
    samples: Sequence[tuple[Work, float]], weights: Sequence[float]
) -> tuple[float, float]:
    """Of steps with no prompt: the seconds that each sequence adds, and each token of context."""
    terms = np.array([(1, work.sequences, work.context) for work, _ in samples], dtype=float)
    relative = terms / np.array([[seconds] for _, seconds in samples])
    weighted = relative * np.array(weights)[:, None]
    _, per_sequence, per_token = _solve_non_negative(weighted.T @ relative, weighted.sum(axis=0))
    return float(per_sequence), float(per_token)


def _slope_changes(knots: Array, tokens: Array, seconds: Array) -> Array:
    """One row for each knot: its change of slope, as a share of a step's time at that size."""
    order = np.argsort(tokens)
    fastest = np.minimum.accumulate(seconds[order][::-1])[::-1]
    scale = _SMOOTHING * knots[1:] / np.interp(knots[1:], tokens[order], fastest)
    changes = np.diff(np.eye(_PLAIN_TERMS + len(knots))[_PLAIN_TERMS:], axis=0)
    return np.asarray(changes * scale[:, None])


def _solve_non_negative(gram: Array, target: Array) -> Array:
    """Least squares with no negative coefficient, by Lawson and Hanson's active-set method.
    SciPy has it, but would add over 100 MB to every installation."""
    scale = 1 / np.sqrt(np.maximum(np.diag(gram), 1e-30))
    # The small ridge settles terms that the samples cannot tell apart. The constant has none, so
    # it takes their cost: batches of one do not show that a batch of two takes longer.
    gram = gram * scale * scale[:, None] + np.diag([1e-12] + [1e-7] * (len(scale) - 1))
    target = target * scale
    solution, free = np.zeros_like(target), np.zeros(len(target), dtype=bool)
    for _ in range(3 * len(target)):
        gradient = np.where(free, 0, target - gram @ solution)
        if gradient.max() <= 1e-9 * target.max():
            break
        free[gradient.argmax()] = True
        while free.any():
            trial = np.zeros_like(solution)
            trial[free] = np.linalg.solve(gram[free][:, free], target[free])
            if not (negative := np.flatnonzero(free & (trial <= 0))).size:
                solution = trial
                break
            steps = solution[negative] / np.maximum(solution[negative] - trial[negative], 1e-30)
            solution += steps.min() * (trial - solution)
            free[negative[steps.argmin()]] = False
    return np.asarray(np.maximum(solution, 0) * scale)
