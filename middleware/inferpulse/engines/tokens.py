"""Counts each sequence's tokens from its scheduler's events. It runs in the server.

Most steps give one more token to each sequence of the step before, and their event says only that.
"""

import time
from collections.abc import Iterable
from typing import Any

from inferpulse.engines.bindings import Binding, Bindings
from inferpulse.engines.receiver import Handler
from inferpulse.schema.facts import Key


class TokenCounter:
    def __init__(self, bindings: Bindings, *, dates_back_s: float = 0.0) -> None:
        """A token has the time of its step, or if that is longer ago than `dates_back_s`, then."""
        self.handlers: dict[str, Handler] = {
            "token": self._one_token_each,
            "lengths": self._lengths,
            "lost": lambda rank, at: self._decoding.pop(rank, None),
        }
        self._bindings = bindings
        self._dates_back_s = dates_back_s
        # By rank: this server's sequences in the last decode step.
        self._decoding: dict[int, list[Binding]] = {}

    def date(self, at: float | None) -> float | None:
        """`None` is now."""
        return max(at, time.monotonic() - self._dates_back_s) if at and self._dates_back_s else None

    def add(self, lengths: Iterable[tuple[Binding | None, int]], at: float | None = None) -> None:
        """Each is a sequence's output so far. A length that is no news is ignored."""
        counts = []
        for binding, length in lengths:
            if binding is None or binding.is_released or binding.is_primer or binding.is_stub:
                continue
            if length > binding.tokens:
                if not binding.is_started:  # another node has computed its prompt
                    self._bindings.start(binding, None, binding.prompt_tokens)
                counts.append((binding.state, binding.index, length - binding.tokens))
                binding.tokens = length
        self._bindings.add_tokens(counts, self.date(at))

    def _one_token_each(self, rank: int, at: float) -> None:
        self.add([(binding, binding.tokens + 1) for binding in self._decoding.get(rank, ())], at)

    def _lengths(
        self, rank: int, at: float, keys: list[Key], lengths: list[int], decodes: bool
    ) -> None:
        bindings: list[Any] = list(map(self._bindings.by_key.get, keys))
        self.add(zip(bindings, lengths, strict=True), at)
        if decodes:
            self._decoding[rank] = list(filter(None, bindings))
