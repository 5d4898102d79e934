"""Turns the prompts that an engine schedules into reports of marks. It runs in its scheduler."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from inferpulse.common.hash_key import hash_key
from inferpulse.schema.cache import (
    PIECE,
    CacheReport,
    CacheShape,
    Cleared,
    Evicted,
    LookedUp,
    Released,
)

MAX_OPEN = 65_536


class _Chain(NamedTuple):
    """Where a prompt's marks have got to."""

    pieces: int
    state: int


class PrefixRecorder:
    def __init__(self, shape: CacheShape, report: Callable[[CacheReport], object]) -> None:
        import numpy

        self._numpy: Any = numpy
        self._shape = shape
        self._report = report
        self._open: dict[int | str, _Chain] = {}
        secret = hashlib.shake_256(hash_key().to_bytes(8)).digest(8 * (PIECE + 4))
        keys = numpy.frombuffer(secret, numpy.uint64) | numpy.uint64(1)
        self._for_tokens, (self._for_place, self._mixer, self._last) = keys[:PIECE], keys[PIECE:-1]
        self._key_id, self._half = int(keys[-1]), numpy.uint64(32)

    def looked_up(
        self,
        key: int | str,
        at: float,
        token_ids: Sequence[int],
        cached_tokens: int,
        namespace: object,
        *,
        limit: int | None = None,
        media: Iterable[tuple[int, str]] = (),
    ) -> None:
        """`media` has the place and the identity of each item that placeholders stand for."""
        # A copy: while there is a view of an engine's array, the engine cannot append to it.
        tokens, size = self._numpy.array(token_ids, self._numpy.int64), len(token_ids)
        for place, identity in media:
            tokens[place] = _hash(identity) >> 1
        marks, chain = self._marks(tokens, _Chain(0, start := _hash(namespace)))
        digest = xxh3_64_intdigest(tokens[chain.pieces * PIECE :].tobytes(), chain.state)
        self._open[key] = chain
        if len(self._open) > MAX_OPEN:
            del self._open[next(iter(self._open))]
        # The last token is always computed.
        counts = size, cached_tokens, size - 1 if limit is None else min(limit, size - 1)
        self._report(LookedUp(at, key, self._shape, self._key_id, start, marks, digest, *counts))

    def released(
        self, key: int | str, at: float, tokens: int, tokens_from: Callable[[int], Sequence[int]]
    ) -> None:
        """`tokens_from` gives the sequence's prompt and output, from that place on."""
        if (chain := self._open.pop(key, None)) is None:
            return
        marks, start = b"", chain.pieces * PIECE
        if tokens - start >= PIECE:
            rest = self._numpy.array(tokens_from(start)[: tokens - start], self._numpy.int64)
            marks = self._marks(rest, chain)[0]
        self._report(Released(at, key, marks, tokens))

    def evicted(self, at: float, tokens: int, idle_tokens: int | None = None) -> None:
        self._report(Evicted(at, self._shape, tokens, idle_tokens))

    def cleared(self, at: float) -> None:
        self._report(Cleared(at))

    def _marks(self, tokens: Any, chain: _Chain) -> tuple[bytes, _Chain]:
        """A running sum of each piece's hash, since a call for each piece would take too long."""
        if not (count := len(tokens) // PIECE):
            return b"", chain
        numpy, end = self._numpy, chain.pieces + count
        hashes = tokens[: count * PIECE].view(numpy.uint64).reshape(count, PIECE) @ self._for_tokens
        hashes += numpy.arange(chain.pieces + 1, end + 1, dtype=numpy.uint64) * self._for_place
        hashes ^= hashes >> self._half
        hashes *= self._mixer
        sums = (hashes ^ hashes >> self._half).cumsum() + numpy.uint64(chain.state)
        marks = (sums * self._last >> self._half).astype(numpy.uint32)
        return marks.tobytes(), _Chain(end, int(sums[-1]))


def _hash(value: object) -> int:
    return xxh3_64_intdigest(ascii(value).encode(), hash_key())
