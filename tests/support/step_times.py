"""Simulated step times, in seconds. A step is a list of (new tokens, context, is prefill).

None was fitted to a card. `card` is an estimate for an 8B model on an H200, from the model's size
and the card's published rates. The others exist so that the step-time model cannot assume it.
"""

import math


def totals(rows):
    """The simulated engine gives its step as a `Work`, which has them already."""
    if hasattr(rows, "pairs"):
        return rows.tokens, rows.context, rows.pairs
    tokens = sum(new for new, _, _ in rows)
    context = sum(context for _, context, is_prefill in rows if not is_prefill)
    pairs = sum(new * (context + new / 2) for new, context, is_prefill in rows if is_prefill)
    return tokens, context, pairs


def card(rows):
    tokens, context, pairs = totals(rows)
    return (max(5, 0.021 * tokens) + 3e-5 * context + 8.7e-7 * pairs) / 1000


def other_coefficients(rows):
    tokens, context, pairs = totals(rows)
    return (max(14, 0.012 * tokens) + 1.1e-4 * context + 2e-6 * pairs) / 1000


def other_shape(rows):
    """Batches are padded, tokens cost less in bulk, and a step with a prompt takes a slow path."""
    tokens, context, pairs = totals(rows)
    padded = 2 ** math.ceil(math.log2(getattr(rows, "sequences", len(rows))))
    slow_path = 9 if pairs else 0
    attention = 0.02 * math.sqrt(context) + 6e-7 * pairs
    return (4 + 0.12 * padded + 0.11 * tokens**0.82 + slow_path + attention) / 1000


def slow_prefill(rows):
    tokens, context, pairs = totals(rows)
    return (max(12, 0.06 * tokens) + 3e-5 * context + 2e-6 * pairs) / 1000


TIMINGS = {one.__name__: one for one in (card, other_coefficients, other_shape, slow_prefill)}
