"""How long the engine takes over a prompt or a step, from the step-time model."""

from collections.abc import Callable
from typing import NamedTuple

from inferpulse.schema.step_model import FittedModel, Work, attention_pairs

# Beyond this many times the largest step so far, the curve is too rough to refuse anyone on.
_TRUSTED_RANGE = 4
_USUAL_STEP_TOKENS = 8192


class Chunking(NamedTuple):
    # The most tokens in a step, and the most of one prompt.
    step_tokens: int | None = None
    chunk_tokens: int | None = None


class StepTimes:
    """All times are 0 until the model has learnt something."""

    def __init__(self, models: Callable[[], list[FittedModel]]) -> None:
        self.ranks = 1
        self.step_tokens = self._chunk_tokens = _USUAL_STEP_TOKENS
        self._models = models
        self._model: FittedModel | None = None

    @property
    def is_known(self) -> bool:
        return self._model is not None

    def refresh(self, chunking: Chunking) -> None:
        models = self._models()
        fitted = [model for model in models if model.largest.tokens]
        self._model = max(fitted, key=lambda model: model.largest.tokens, default=None)
        self.ranks = len(models) or 1
        self.step_tokens = chunking.step_tokens or _USUAL_STEP_TOKENS
        self._chunk_tokens = min(chunking.chunk_tokens or self.step_tokens, self.step_tokens)

    def covers(self, tokens: float) -> bool:
        largest = 0 if self._model is None else self._model.largest.tokens
        return min(tokens, self._chunk_tokens) <= _TRUSTED_RANGE * largest

    def step_s(self, sequences: float, context: float) -> float:
        """Of a step that only decodes."""
        if self._model is None:
            return 0.0
        count = max(round(sequences / self.ranks), 1)
        return self._model.usual_s(Work(count, count, int(context / self.ranks)))

    def steps_for(self, tokens: float) -> int:
        return int((tokens - 1) // self._chunk_tokens) + 1

    def prefill_s(self, tokens: float, cached: float = 0) -> float:
        """What a prompt adds to the steps that it is in."""
        if self._model is None or tokens < 1:
            return 0.0
        curve, (chunks, rest) = self._model.curve, divmod(int(tokens), self._chunk_tokens)
        seconds = chunks * curve.for_tokens(self._chunk_tokens) + curve.for_tokens(rest)
        seconds += self.steps_for(tokens) * curve.with_prefill
        return seconds + curve.per_pair * attention_pairs(int(tokens), int(cached))

    def blocking_s(self, tokens: float, prefill_s: float) -> float:
        """How long it holds up a later prompt, which can share its steps if chunks leave room."""
        if self._chunk_tokens < self.step_tokens:
            prefill_s *= min(2 * self._chunk_tokens / max(tokens, 1), 1)
        return prefill_s / self.ranks
