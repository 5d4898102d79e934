"""How long the engine takes over a prompt or a step, by the companion's last model."""

from typing import NamedTuple

from inferpulse.schema.step_model import FittedModel, Work, attention_pairs

# A step is like those that were seen if none of its counts is more than this many times theirs.
_SEEN_RANGE = 2
_USUAL_STEP_TOKENS = 8192


class Chunking(NamedTuple):
    # The most tokens in a step, and the most of one prompt.
    step_tokens: int | None = None
    chunk_tokens: int | None = None


class PromptTime(NamedTuple):
    # What a prompt adds to all its steps, to those that a later prompt waits for, and to its first.
    prefill_s: float = 0.0
    blocking_s: float = 0.0
    first_step_s: float = 0.0
    steps: int = 1
    # The model has seen such steps. Otherwise the times are good for a forecast, and no more.
    is_seen: bool = False


class StepTimes:
    """All times are 0 until the model has learnt something."""

    def __init__(self) -> None:
        self.ranks = 1
        self.step_tokens = self.chunk_tokens = _USUAL_STEP_TOKENS
        # Of a step that is full of prompts.
        self.full_step_s = 0.0
        self._model: FittedModel | None = None

    @property
    def is_known(self) -> bool:
        return self._model is not None

    def refresh(self, models: list[FittedModel], chunking: Chunking) -> None:
        fitted = [model for model in models if model.largest.tokens]
        self._model = max(fitted, key=lambda model: model.largest.tokens, default=None)
        self.ranks = len(models) or 1
        self.step_tokens = chunking.step_tokens or _USUAL_STEP_TOKENS
        self.chunk_tokens = min(chunking.chunk_tokens or self.step_tokens, self.step_tokens)
        self.full_step_s = self.of_prompt(self.step_tokens).prefill_s

    def step_s(self, sequences: float, context: float) -> float:
        """Of a step that only decodes. A larger one than any so far is taken for the largest."""
        if self._model is None:
            return 0.0
        largest = self._model.largest
        count = max(min(round(sequences / self.ranks), largest.sequences), 1)
        work = Work(count, count, int(min(context / self.ranks, largest.context)))
        # Until a step has had no prompt in it, there is only the curve.
        return self._model.usual_s(work) or self._model.curve.seconds(work)

    def of_prompt(self, tokens: float, cached: float = 0) -> PromptTime:
        """`tokens` are to be computed, after the `cached` ones."""
        if self._model is None:
            return PromptTime()
        curve, largest, size = self._model.curve, self._model.largest, max(int(tokens), 1)
        chunks, rest = divmod(size, self.chunk_tokens)
        steps, first = chunks + (rest > 0), min(size, self.chunk_tokens)
        seconds = chunks * curve.for_tokens(self.chunk_tokens) + curve.for_tokens(rest)
        seconds += curve.per_pair * attention_pairs(size, int(cached))
        own_s = seconds + steps * curve.with_prefill
        # Others wait for that cost once in a step, however many prompts the step has.
        blocking_s = seconds = seconds + curve.with_prefill * size / self.step_tokens
        if self.chunk_tokens < self.step_tokens:  # a later prompt can share its steps
            blocking_s *= min(2 * first / size, 1)
        last_pairs = attention_pairs(first, int(cached) + size - first)
        is_seen = (
            first <= _SEEN_RANGE * largest.tokens and last_pairs <= _SEEN_RANGE**2 * largest.pairs
        )
        return PromptTime(own_s, blocking_s / self.ranks, seconds * first / size, steps, is_seen)
