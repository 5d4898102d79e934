"""The prefixes that one rank's cache has held, in the order in which they were last used.

Each piece of a prompt belongs to the `Use` that touched it last. A use starts with its whole
sequence, and later ones take over its head, so what it keeps is always a tail. A prompt is matched
by going from one use to the next, each of which is found by its first mark.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from inferpulse.schema.cache import MARK_BYTES, PIECE

MAX_USES = 32_768
# Each holds the first mark of a use that was forgotten, until another takes its place.
_TRACES = 2**20


class Use(Struct, eq=False, gc=False):
    marks: bytes
    # In tokens: where its marks begin, where its prompt ended, and how far it filled the cache.
    start: int
    prompt_end: int
    end: int
    tenant: str | None
    # The number by which history names its prompt.
    lookup: int
    # When it was released: the tokens that had been evicted, and the number of writes.
    evictions: int = 0
    writes: int = 0
    # Its place in the order. It has none while its sequence runs.
    place: int | None = None
    # Of its tokens, those that are thought to be in the cache still, and when the last one went.
    resident: int = 0
    evicted_at: float | None = None

    @property
    def tokens(self) -> int:
        return max(self.end - self.start, 0) if self.marks else 0


class Stretch(NamedTuple):
    """The tokens of a prompt that belong to one use."""

    use: Use
    start: int
    end: int


class PrefixMemory:
    def __init__(self) -> None:
        import numpy

        # Of the uses whose sequences run, and of all the marks that are kept.
        self.running_tokens = self.remembered_tokens = 0
        self.resident_tokens = 0
        self._by_start: dict[int, Use] = {}
        # Oldest first, with `None` for one that has gone. The sizes are for sums.
        self._order: list[Use | None] = []
        self._sizes = numpy.zeros(2 * MAX_USES, numpy.int32)
        # The places of the oldest use, and of the oldest that may be resident.
        self._oldest = self._frontier = 0
        self._traces: array[int] | None = None

    def match(self, marks: bytes) -> list[Stretch]:
        found, start = [], 0
        while (at := _offset(start)) < len(marks):
            if (use := self._by_start.get(_name(start, marks, at))) is None:
                break
            found.append(Stretch(use, start, start := start + _in_common(use.marks, marks, at)))
        return found

    def has_forgotten(self, marks: bytes, start: int) -> bool:
        """Whether the piece at `start` is known to have been seen, though it is not matched."""
        if self._traces is None or (at := _offset(start)) >= len(marks):
            return False
        name = _name(start, marks, at)
        return self._traces[name % _TRACES] == _fingerprint(name)

    def depth(self, use: Use) -> int:
        """The tokens that are in use, or have been used since. A cache keeps these first."""
        if use.place is None:
            return 0
        return self.running_tokens + int(self._sizes[use.place + 1 : len(self._order)].sum())

    def add(self, use: Use, stretches: list[Stretch]) -> None:
        """A running sequence's, which takes over the `stretches` that it matched."""
        for other, start, end in stretches:
            self._cut(other, end - start)
        if use.marks:
            self._by_start[_name(0, use.marks)] = use
        self.running_tokens += use.tokens
        self.remembered_tokens += _tokens(use.marks)

    def release(self, use: Use, end: int) -> None:
        """It becomes the most recent, and holds no tokens past `end`."""
        self.running_tokens -= use.tokens
        use.end = min(use.end, end)
        if not use.marks:
            return
        if len(self._order) == len(self._sizes):
            self._close_up()
        use.place, use.resident = len(self._order), use.tokens
        self._order.append(use)
        self._sizes[use.place] = use.resident
        self.resident_tokens += use.resident

    def evict(self, tokens: int, at: float) -> Iterator[tuple[Use, int]]:
        """As a cache does that drops the least recently used, each from its end."""
        while tokens > 0 and (use := self.next_to_go()) is not None:
            taken = min(tokens, use.resident)
            use.resident, use.evicted_at, tokens = use.resident - taken, at, tokens - taken
            self.resident_tokens -= taken
            yield use, taken

    def next_to_go(self) -> Use | None:
        while self._frontier < len(self._order):
            if (use := self._order[self._frontier]) is not None and use.resident:
                return use
            self._frontier += 1
        return None

    def oldest(self) -> Use | None:
        while self._oldest < len(self._order):
            if (use := self._order[self._oldest]) is not None:
                return use
            self._oldest += 1
        return None

    def forget_beyond(self, tokens: int, uses: int) -> None:
        while self.remembered_tokens > tokens or len(self._by_start) > uses:
            if (use := self.oldest()) is None:
                return
            self._traces = self._traces or array("I", bytes(4 * _TRACES))
            name = _name(use.start, use.marks)
            self._traces[name % _TRACES] = _fingerprint(name)
            self._cut(use, _tokens(use.marks))

    def _cut(self, use: Use, tokens: int) -> None:
        """Takes that many from its head."""
        if self._by_start.get(name := _name(use.start, use.marks)) is use:
            del self._by_start[name]
        before = use.tokens
        use.marks, use.start = use.marks[_offset(tokens) :], use.start + tokens
        self.remembered_tokens -= tokens
        if use.marks:
            self._by_start[_name(use.start, use.marks)] = use
        if use.place is None:
            self.running_tokens -= before - use.tokens
            return
        resident = min(max(use.resident - tokens, 0), use.tokens)
        self.resident_tokens -= use.resident - resident
        use.resident, self._sizes[use.place] = resident, use.tokens
        if not use.marks:
            self._order[use.place] = None

    def _close_up(self) -> None:
        uses = list(filter(None, self._order))
        for place, use in enumerate(uses):
            use.place = place
        self._sizes[: len(uses)] = [use.tokens for use in uses]
        self._order, self._oldest, self._frontier = [*uses], 0, 0


def _offset(tokens: int) -> int:
    return tokens // PIECE * MARK_BYTES


def _tokens(marks: bytes) -> int:
    return len(marks) // MARK_BYTES * PIECE


def _name(start: int, marks: bytes, at: int = 0) -> int:
    return start << 32 | int.from_bytes(marks[at : at + MARK_BYTES])


def _fingerprint(name: int) -> int:
    """What its place among the traces does not tell of it. It is never 0."""
    return name // _TRACES % (2**32 - 1) + 1


def _in_common(known: bytes, marks: bytes, at: int) -> int:
    """In tokens. The first marks are equal, and none is equal after one that differs."""

    def differs(offset: int) -> bool:
        return not marks.startswith(known[offset : offset + MARK_BYTES], at + offset)

    offsets = range(0, min(len(known), len(marks) - at), MARK_BYTES)
    return bisect_left(offsets, True, 1, key=differs) * PIECE
