"""Rebuilds, from who shared how much with whom, the blocks that a simulated cache can match.

Sequences form a tree: each leaves another at the token where they begin to differ. A block ends
wherever one does, so equal prefixes have equal blocks.
"""

import itertools
from bisect import bisect_right
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from inferpulse.schema.cache import PIECE
from inferpulse.schema.runs import Demand
from inferpulse_app.simulation.job import Blocks


@dataclass(eq=False, slots=True)
class _Branch:
    """The tokens of one sequence from `start` on. Those before are its parent's."""

    parent: "_Branch | None"
    start: int
    # It stands for a sequence that is not replayed. This far, that has been put in the cache.
    warm_until: int | None = None
    cuts: set[int] = field(default_factory=set)
    # From the sequence's first token, with the offset at which each ends.
    blocks: list[tuple[int, int]] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)


class Prompt(NamedTuple):
    branch: _Branch
    tokens: int
    warm_tokens: int


class PromptBlocks(NamedTuple):
    blocks: Blocks
    warm_blocks: int
    answer_blocks: Blocks


class PrefixTree:
    """`add` all the prompts, in the order of their lookups. Then `build`, and ask for blocks."""

    def __init__(self, block_size: int, longest_block: int) -> None:
        """A block is evicted whole, so a long one is cut at each `longest_block` tokens."""
        self._block_size, self._longest_block = block_size, longest_block
        self._branches: list[_Branch] = []
        self._by_lookup: dict[tuple[Hashable, int], _Branch] = {}

    def add(self, run: Hashable, demand: Demand, tokens: int, cached: int) -> Prompt:
        parent, shared, warm = None, 0, 0
        for behind, end in demand.shared if demand.lookup is not None else ():
            key = run, (demand.lookup or 0) - behind
            known = self._by_lookup.get(key)
            parent = known or self._by_lookup.setdefault(key, self._fork(parent, shared, 0))
            shared = min(end - end % self._block_size, tokens)
        if cached - shared >= PIECE:  # it reused more than is known to have been sent
            parent = self._fork(parent, shared, 0)
        shared = max(shared, min(cached, tokens)) if parent else 0
        own, reused = self._fork(parent, shared, None), min(cached, shared)
        if demand.lookup is not None and demand.prompts == 1:
            self._by_lookup[run, demand.lookup] = own
        if (source := _holder(parent, reused)) and source.warm_until is not None:
            warm = reused if reused > source.warm_until else 0
            source.warm_until = max(source.warm_until, reused)
            source.cuts.add(reused)
        own.cuts.add(tokens)
        return Prompt(own, tokens, warm)

    def build(self) -> None:
        marks = itertools.count(1)
        for branch in self._branches:
            if (parent := branch.parent) is not None:
                count = bisect_right(parent.ends, branch.start)
                branch.blocks, branch.ends = parent.blocks[:count], parent.ends[:count]
            for start, end in itertools.pairwise([branch.start, *self._ends_in(branch)]):
                branch.blocks.append((next(marks), end - start))
                branch.ends.append(end)

    def blocks_of(self, prompt: Prompt) -> PromptBlocks:
        blocks, ends = prompt.branch.blocks, prompt.branch.ends
        count = bisect_right(ends, prompt.tokens)
        own = blocks if count == len(blocks) else blocks[:count]
        return PromptBlocks(own, bisect_right(ends, prompt.warm_tokens), blocks[count:])

    def _fork(self, parent: _Branch | None, start: int, warm_until: int | None) -> _Branch:
        if (parent := _holder(parent, start)) is not None:
            parent.cuts.add(start)
        self._branches.append(branch := _Branch(parent, start if parent else 0, warm_until))
        return branch

    def _ends_in(self, branch: _Branch) -> Iterator[int]:
        start = branch.start
        for cut in sorted(cut for cut in branch.cuts if cut > start):
            yield from range(start + self._longest_block, cut, self._longest_block)
            yield (start := cut)


def _holder(branch: _Branch | None, tokens: int) -> _Branch | None:
    """The branch that has the last of a sequence's first `tokens`."""
    while branch is not None and tokens <= branch.start:
        branch = branch.parent
    return branch
