"""A plain prefix cache of blocks, which our account of a cache is held against."""

from collections import OrderedDict


class BlockCache:
    """For one sequence at a time. A block is named by all the tokens up to its end."""

    def __init__(self, capacity):
        self.capacity, self.block = capacity, 16
        # Least recently used first, each with the tenant that used it last.
        self.blocks = OrderedDict()

    def serve(self, tokens, tenant=None):
        """Returns the tokens reused, and the tenant of each block that was evicted."""
        ends = range(self.block, len(tokens) + 1, self.block)
        names = [hash(tuple(tokens[:end])) for end in ends]
        held = next((n for n, name in enumerate(names) if name not in self.blocks), len(names))
        for name in reversed(names):
            self.blocks[name] = tenant
            self.blocks.move_to_end(name)
        excess = len(self.blocks) - self.capacity // self.block
        evicted = [self.blocks.popitem(last=False)[1] for _ in range(excess)]
        return min(held, (len(tokens) - 1) // self.block) * self.block, evicted
