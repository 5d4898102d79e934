"""What a step had to compute."""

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
