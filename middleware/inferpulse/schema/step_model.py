"""What a step had to compute, and how long that takes. The companion fits it for admission."""

from bisect import bisect_right
from typing import NamedTuple

# Attention over this many tokens costs roughly as much as one new token. It only compares steps
# for which nothing has been learnt yet.
_ATTENDED_PER_TOKEN = 1000


class Work(NamedTuple):
    tokens: int = 0
    sequences: int = 0
    # The cached tokens that its decoding sequences read.
    context: int = 0
    # Each new prompt token, times the tokens that it attends to.
    pairs: int = 0
    prefills: int = 0

    @property
    def size(self) -> float:
        return self.tokens + (self.context + self.pairs) / _ATTENDED_PER_TOKEN

    @property
    def bucket(self) -> tuple[int, int, int, int]:
        """Steps of about the same make-up share one. Each count is taken on a log scale."""
        tokens, sequences, context, pairs, prefills = self
        if prefills:
            decoding = (context >> 14).bit_length()
            return (tokens * tokens).bit_length(), -1, decoding, (pairs >> 18).bit_length()
        context >>= 9
        return (tokens * tokens).bit_length(), sequences.bit_length(), (context**2).bit_length(), 0


def attention_pairs(new_tokens: int, context: int) -> int:
    return new_tokens * (2 * context + new_tokens) // 2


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


class FittedModel(NamedTuple):
    """One engine's step times, as last learnt."""

    curve: Curve
    # Of each count, the most in any step that was fitted.
    largest: Work
    # Recent decode steps over what was learnt. It is 0 until one has been seen.
    drift: float
    # Measured time over the curve's, by `Work.bucket`.
    corrections: dict[tuple[int, ...], float]

    def usual_s(self, decode: Work) -> float:
        """Of a step with no prompt."""
        return self.curve.seconds(decode) * self.corrections.get(decode.bucket, 1) * self.drift
