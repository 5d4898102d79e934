"""A model of an engine's KV cache: blocks that requests hold, and idle ones that go oldest first.

A block is named by a mark, which also stands for all the blocks before it in its prompt. Admission
follows the real cache with one of these, and the simulated engine runs on one.
"""

import itertools
from collections import OrderedDict
from collections.abc import Container, Iterator, Sequence
from typing import Any


class BlockCache:
    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self.held_tokens = 0.0
        self._idle_tokens = 0.0
        self._tokens: dict[int, float] = {}
        self._holders: dict[int, int] = {}
        # The next to be evicted is first. Each has the tag that it was last released with.
        self._idle: OrderedDict[int, Any] = OrderedDict()
        # Marks are not negative, so these name blocks that no prompt will ask for.
        self._unnamed = itertools.count(-1, -1)

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def free_tokens(self) -> float:
        """Empty or idle."""
        return self.capacity - self.held_tokens

    def find(self, marks: Sequence[int]) -> tuple[int, int]:
        """How many of a prompt's first blocks are cached, and how many of those are held."""
        return _leading(marks, self._tokens), _leading(marks, self._holders)

    def hold(self, marks: Sequence[int], sizes: Sequence[float]) -> None:
        tokens, holders = self._tokens, self._holders
        for mark, size in zip(marks, sizes, strict=True):
            if (count := holders.get(mark, 0)) == 0:
                if mark in tokens:
                    del self._idle[mark]
                    self._idle_tokens -= tokens[mark]
                self.held_tokens += tokens.setdefault(mark, size)
            holders[mark] = count + 1
        self._evict()

    def grow(self, tokens: float) -> None:
        """By tokens that have no mark, as output has. Give them back with `release`."""
        self.held_tokens += tokens
        self._evict()

    def release(self, marks: Sequence[int], grown: float, tag: object = None) -> None:
        """A prompt's last block is evicted first."""
        tokens, holders, idle, freed = self._tokens, self._holders, self._idle, grown
        if grown:
            tokens[unnamed := next(self._unnamed)], idle[unnamed] = grown, None
        for mark in reversed(marks):
            if (count := holders.pop(mark)) > 1:
                holders[mark] = count - 1
            else:
                idle[mark], freed = tag, freed + tokens[mark]
        self.held_tokens -= freed
        self._idle_tokens += freed

    def next_evicted(self) -> Iterator[tuple[float, Any]]:
        """What new tokens would replace, in order, with its tags. Empty room is first."""
        yield max(self.free_tokens - self._idle_tokens, 0), None
        for mark, tag in self._idle.items():
            yield self._tokens[mark], tag

    def _evict(self) -> None:
        while self._idle and self._idle_tokens > self.capacity - self.held_tokens:
            self._idle_tokens -= self._tokens.pop(self._idle.popitem(last=False)[0])


def _leading(marks: Sequence[int], present: Container[int]) -> int:
    return len(list(itertools.takewhile(present.__contains__, marks)))
