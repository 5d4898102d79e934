"""Divides one step's measured time into decoding, prompts, and what its work does not explain."""

from typing import Literal, NamedTuple

from inferpulse.companion.analysis.steps.model import PAUSE_S, Estimate
from inferpulse.schema.codes import DelayCause

# `held` is a slowdown for heat or by the hardware. `capped` is the power cap, which is ordinary
# under load, so it counts only if steps stay slow.
Clocks = Literal["free", "capped", "held"]

# No slowdown makes a step longer than this many times its usual length.
_DEEPEST_SLOWDOWN = 8
_SLOWDOWN_MARGIN = 1.1


class StepParts(NamedTuple):
    decode_s: float
    prefill_s: float
    # In the order that they are taken to follow the other two.
    excess: tuple[tuple[DelayCause, float], ...] = ()


def split_step(
    seconds: float, estimate: Estimate, *, has_prefill: bool, throttled: bool
) -> StepParts:
    """The parts add up to `seconds`."""
    decode_s, expected_s, limit_s, in_range = estimate
    if throttled and in_range and seconds > expected_s * _SLOWDOWN_MARGIN:
        slowed_s = seconds
        if seconds > expected_s * _DEEPEST_SLOWDOWN + PAUSE_S:
            slowed_s = expected_s * _DEEPEST_SLOWDOWN
        slowed: tuple[DelayCause, float] = "gpu_throttled", slowed_s - expected_s
        return StepParts(
            decode_s, expected_s - decode_s, (slowed, ("engine_pause", seconds - slowed_s))
        )
    if seconds <= limit_s + PAUSE_S:
        if not has_prefill:
            return StepParts(seconds, 0.0)
        # What passes the limit is jitter, for which no prompt is blamed.
        prefill_s = max(min(seconds, limit_s) - decode_s, 0.0)
        return StepParts(seconds - prefill_s, prefill_s)
    if in_range:
        return StepParts(decode_s, expected_s - decode_s, (("engine_pause", seconds - expected_s),))
    # Its work took anything up to the limit, so that much cannot be divided.
    unknown: tuple[DelayCause, float] = "unexplained", limit_s - decode_s
    return StepParts(decode_s, 0.0, (unknown, ("engine_pause", seconds - limit_s)))
