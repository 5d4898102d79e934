"""Estimates a request's tokens before the app has seen it, from its tenant's recent requests."""

import statistics
from collections import deque

from inferpulse.server.admission.ticket import Prompt, Ticket

_BYTES_PER_TOKEN = 4
_USUAL_OUTPUT = 256
_SAMPLES = 15
# In a smaller body, what surrounds the prompt hides the ratio.
_SMALL_BODY_BYTES = 1024
_SMOOTHING = 0.1
# A client may ask for any number, and an estimate must stay a sane one.
_MOST_TOKENS = 10_000_000


class _Recent:
    def __init__(self) -> None:
        # For small bodies and for large ones.
        self.ratios = deque[float](maxlen=_SAMPLES), deque[float](maxlen=_SAMPLES)
        self.tokens_per_byte = [1 / _BYTES_PER_TOKEN] * 2
        self.uncached_share = 1.0
        self.output: float | None = None
        # Of those that gave `max_tokens`, the share that used them all.
        self.reaching_limit = 1.0


class SizeEstimates:
    def __init__(self) -> None:
        self._by_share: dict[int, _Recent] = {}
        self._node = _Recent()

    def estimate(self, ticket: Ticket, context_tokens: int | None) -> None:
        request, recent = ticket.request, self._by_share.get(ticket.inner_share, self._node)
        most = context_tokens or _MOST_TOKENS
        ratio = recent.tokens_per_byte[request.body_bytes >= _SMALL_BODY_BYTES]
        ticket.prompt_tokens = min(max(request.body_bytes * ratio, 1), most)
        ticket.uncached_tokens = max(ticket.prompt_tokens * recent.uncached_share, 1)
        ticket.is_output_learnt = recent is not self._node and recent.output is not None
        limit = min(request.max_tokens or most, most)
        if request.operation == "embeddings":
            ticket.output_tokens = 1
        elif request.max_tokens and recent.reaching_limit > 0.5:
            ticket.output_tokens = limit
        else:
            ticket.output_tokens = min(recent.output or _USUAL_OUTPUT, limit)

    def learn_prompt(self, ticket: Ticket, prompt: Prompt) -> None:
        if not prompt.tokens or not (size := ticket.request.body_bytes):
            return
        is_large = size >= _SMALL_BODY_BYTES
        for recent in self._learners(ticket):
            # The median, since one body with an image in it says nothing of the next.
            recent.ratios[is_large].append(prompt.tokens / size)
            recent.tokens_per_byte[is_large] = statistics.median(recent.ratios[is_large])
            uncached = 1 - min((prompt.cached or 0) / prompt.tokens, 1)
            recent.uncached_share += _SMOOTHING * (uncached - recent.uncached_share)

    def learn_output(self, ticket: Ticket, tokens: float) -> None:
        """Of one choice of a request that was served whole."""
        for recent in self._learners(ticket):
            mean = tokens if recent.output is None else recent.output
            recent.output = mean + _SMOOTHING * (tokens - mean)
            if limit := ticket.request.max_tokens:
                recent.reaching_limit += (
                    3 * _SMOOTHING * ((tokens >= 0.95 * limit) - recent.reaching_limit)
                )

    def _learners(self, ticket: Ticket) -> tuple[_Recent, _Recent]:
        if (own := self._by_share.get(ticket.inner_share)) is None:
            own = self._by_share[ticket.inner_share] = _Recent()
            own.tokens_per_byte = list(self._node.tokens_per_byte)
        return own, self._node
