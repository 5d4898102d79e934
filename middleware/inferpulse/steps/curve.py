"""A step's time as a sum of terms, one for each kind of work."""

from bisect import bisect_right
from typing import NamedTuple

from inferpulse.steps.work import Work


class Curve(NamedTuple):
    """All in seconds, and none negative. The term for tokens is piecewise linear: a small step is
    bound by reading the weights and a large one by arithmetic, with the knee anywhere."""

    constant: float = 0.0
    per_sequence: float = 0.0
    per_context_token: float = 0.0
    per_pair: float = 0.0
    # A step with a prompt in it often takes a slower path, such as one with no CUDA graph.
    with_prefill: float = 0.0
    # The token counts at which the slope changes, the term's value at each, and the slope after.
    knots: tuple[int, ...] = (0,)
    at_knots: tuple[float, ...] = (0.0,)
    slopes: tuple[float, ...] = (0.0,)

    def for_tokens(self, tokens: int) -> float:
        piece = bisect_right(self.knots, tokens) - 1
        return self.at_knots[piece] + self.slopes[piece] * (tokens - self.knots[piece])

    def seconds(self, work: Work) -> float:
        tokens, sequences, context, pairs, prefills = work
        return (
            self.constant
            + self.per_sequence * sequences
            + self.per_context_token * context
            + self.per_pair * pairs
            + (self.with_prefill if prefills else 0)
            + self.for_tokens(tokens)
        )
