"""Estimates a request's tokens before the app has seen it, from like requests that it has taken."""

import bisect
import math
import statistics
from collections import OrderedDict, deque
from collections.abc import Hashable

from inferpulse.server.admission.ticket import Ticket

_BYTES_PER_TOKEN = 4
# Of that estimate, for a tenant whose prompts have never been counted.
_UNSEEN_SHARE = 0.5
# In a smaller prompt, the template's own tokens hide the ratio.
_SMALL_PROMPT_BYTES = 1024
# A size that nothing has confirmed is believed up to this, or up to twice its tenant's usual one.
_BELIEVED_TOKENS = 4096
# Until like requests have ended, an answer is taken to have this many tokens, or `max_tokens` if
# that is no more than the second figure.
_USUAL_OUTPUT, _LIKELY_LIMIT = 256, 1024
_OUTPUT_SAMPLES, _LEARNT_FROM = 31, 3
_MAX_KINDS = 4096


class Medians:
    """The recent values of each kind of thing. The kind that was longest unseen is forgotten."""

    def __init__(self, samples: int = 15) -> None:
        self._samples = samples
        # In the order of arrival, and sorted.
        self._kinds: OrderedDict[Hashable, tuple[deque[float], list[float]]] = OrderedDict()

    def add(self, value: float, *kinds: Hashable) -> None:
        for kind in kinds:
            recent = self._kinds.pop(kind, (deque[float](maxlen=self._samples),))[0]
            recent.append(value)
            self._kinds[kind] = recent, sorted(recent)
            if len(self._kinds) > _MAX_KINDS:
                self._kinds.popitem(last=False)

    def values(self, kind: Hashable) -> list[float]:
        """Sorted."""
        return found[1] if (found := self._kinds.get(kind)) else []

    def get(self, default: float, *kinds: Hashable) -> float:
        """Of the first of those kinds that has been seen."""
        for kind in kinds:
            if values := self.values(kind):
                return (values[len(values) // 2] + values[(len(values) - 1) // 2]) / 2
        return default


class SizeEstimates:
    """Medians, so that one odd request says nothing of the next."""

    def __init__(self) -> None:
        self._tokens_per_byte, self._prompts, self._cache_errors = Medians(), Medians(), Medians()
        # An answer that reached its `max_tokens` is kept as infinite.
        self._outputs = Medians(_OUTPUT_SAMPLES)

    def estimate(self, ticket: Ticket, context_tokens: int | None, *, is_believed: bool) -> None:
        """One that is not believed is taken for its tenant's usual request."""
        request, text = ticket.request, ticket.request.text
        ratio = self._tokens_per_byte.get(1 / _BYTES_PER_TOKEN, *_by_size(ticket))
        tokens = max(text.tokens or text.size * ratio, 1)
        # What cannot fit will be rejected, or is not all text.
        if not is_believed or tokens > request.choices * (context_tokens or math.inf):
            tokens = min(tokens, self._prompts.get(_USUAL_OUTPUT, ticket.inner_share, None))
        ticket.prompt_tokens, ticket.sequences = tokens, request.choices if is_believed else 1
        if text.tokens is None:
            ratios = self._tokens_per_byte.values(_by_size(ticket)[0])
            ticket.least_share = ratios[0] / ratio if ratios else _UNSEEN_SHARE
        self.match(ticket, 0, 0)
        limit, lengths = request.max_tokens or math.inf, self._outputs.values(_by_limit(ticket))
        ticket.is_output_learnt = len(lengths) >= _LEARNT_FROM
        if request.operation == "embeddings":
            ticket.output_tokens, ticket.is_output_learnt = 1, True
        elif lengths:
            ticket.output_tokens = statistics.fmean(min(length, limit) for length in lengths)
        else:
            ticket.output_tokens = limit if limit <= _LIKELY_LIMIT else _USUAL_OUTPUT

    def match(self, ticket: Ticket, matched: float, held: float) -> None:
        """Those shares of its prompt were seen before. What the engine then found of earlier ones
        corrects that: it may cache nothing, or what other workers sent."""
        ticket.matched = matched
        error = self._cache_errors.get(0, *_by_match(ticket))
        ticket.cached = 1.0 if ticket.request.is_prefilled else min(max(matched + error, 0), 1)
        ticket.held = min(held, ticket.cached)

    def outputs_left(self, ticket: Ticket, made: float) -> float:
        """Each request draws its own from the like ones that got as far, or all would seem to end
        together. One that has outlasted them all is taken to be half way."""
        lengths = self._outputs.values(_by_limit(ticket))
        if longer := len(lengths) - bisect.bisect(lengths, made):
            expected = lengths[-1 - int(longer * (ticket.since * 997 % 1))]
        else:
            expected = max(ticket.output_tokens, 2 * made + 1)
        return max(min(expected, ticket.request.max_tokens or math.inf) - made, 0)

    def believable_tokens(self, ticket: Ticket) -> float:
        """Its uncached tokens, as far as its tenant may be charged for them."""
        if ticket.is_counted:
            return ticket.uncached_tokens
        usual = self._prompts.get(0, ticket.inner_share)
        return min(ticket.uncached_tokens, max(_BELIEVED_TOKENS, 2 * usual))

    def learn_prompt(self, ticket: Ticket) -> None:
        """Once the engine has started it, or else once it has ended."""
        request, prompt = ticket.request, ticket.request.progress.prompt()
        ticket.take_size(prompt)
        self._prompts.add(ticket.prompt_tokens, ticket.inner_share, None)
        if not prompt.tokens:
            return
        if request.text.size and request.text.tokens is None:
            self._tokens_per_byte.add(prompt.tokens / request.text.size, *_by_size(ticket))
        if not request.is_prefilled:
            error = (prompt.cached or 0) / prompt.tokens - ticket.matched
            self._cache_errors.add(error, *_by_match(ticket))

    def learn_output(self, ticket: Ticket, tokens: float) -> None:
        """Of one choice of a request that was served whole."""
        is_cut = tokens >= 0.95 * (ticket.request.max_tokens or math.inf)
        self._outputs.add(math.inf if is_cut else tokens, _by_limit(ticket))


def _by_size(ticket: Ticket) -> tuple[Hashable, ...]:
    is_large = ticket.request.text.size >= _SMALL_PROMPT_BYTES
    return (ticket.inner_share, is_large), is_large


def _by_match(ticket: Ticket) -> tuple[Hashable, ...]:
    is_hit = ticket.matched > 0.5
    return ((ticket.inner_share, True), True) if is_hit else ((ticket.inner_share, False),)


def _by_limit(ticket: Ticket) -> Hashable:
    """Like requests have one tenant, and a `max_tokens` within a factor of four."""
    limit = ticket.request.max_tokens
    return ticket.inner_share, limit and (limit.bit_length() + 1) // 2
