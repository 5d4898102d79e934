"""Counts each sequence's tokens from its scheduler's events. It runs in the server.

Most steps give one more token to each sequence of the step before, and their event says only that.
"""

from inferpulse.engines.bindings import Binding, Bindings
from inferpulse.engines.receiver import Handler
from inferpulse.schema.facts import Key


class TokenCounter:
    def __init__(self, bindings: Bindings, *, dates_back: bool = False) -> None:
        """With `dates_back` a token has the time of its step, and not that of its arrival here."""
        self.handlers: dict[str, Handler] = {
            "token": self._one_token_each,
            "lengths": self._lengths,
            "lost": lambda rank, at: self._decoding.pop(rank, None),
        }
        self._bindings = bindings
        self.dates_back = dates_back
        # By rank: this server's sequences in the last decode step.
        self._decoding: dict[int, list[Binding]] = {}

    def add(self, lengths: list[tuple[Binding, int]], at: float | None = None) -> None:
        """Each is a sequence's output so far. A length that is no news is ignored."""
        counts = []
        for binding, length in lengths:
            is_real = not (binding.is_released or binding.is_primer or binding.is_stub)
            if length > binding.tokens and is_real:
                if not binding.is_started:  # another node has computed its prompt
                    self._bindings.start(binding, None, binding.prompt_tokens)
                counts.append((binding.state, binding.index, length - binding.tokens))
                binding.tokens = length
        self._bindings.add_tokens(counts, at if self.dates_back else None)

    def _one_token_each(self, rank: int, at: float) -> None:
        self.add([(binding, binding.tokens + 1) for binding in self._decoding.get(rank, ())], at)

    def _lengths(
        self, rank: int, at: float, keys: list[Key], lengths: list[int], decodes: bool
    ) -> None:
        rows = zip(map(self._bindings.by_key.get, keys), lengths, strict=True)
        own = [(binding, length) for binding, length in rows if binding is not None]
        self.add(own, at)
        if decodes:
            self._decoding[rank] = [binding for binding, _ in own]
