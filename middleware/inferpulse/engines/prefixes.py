"""Turns the prompts that an engine schedules into reports of marks. It runs in its scheduler."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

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

    tokens: int
    state: int


class PrefixRecorder:
    def __init__(
        self, shape: CacheShape, report: Callable[[CacheReport], object], typecode: str = "q"
    ) -> None:
        """With the `typecode` of the engine's own arrays, its tokens are copied in one block."""
        self._shape = shape
        self._report = report
        self._typecode = typecode
        self._key_id = _hash("key")
        self._open: dict[int | str, _Chain] = {}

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
        tokens, size = array(self._typecode, token_ids), len(token_ids)
        for place, identity in media:
            tokens[place] = _hash(identity) % 2**31
        marks, state = _marks(tokens, start := _hash(namespace))
        chain = _Chain(size - size % PIECE, state)
        digest = xxh3_64_intdigest(tokens[chain.tokens :], state)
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
        marks, start = b"", chain.tokens
        if tokens - start >= PIECE:
            rest = array(self._typecode, tokens_from(start)[: tokens - start])
            marks = _marks(rest, chain.state)[0]
        self._report(Released(at, key, marks, tokens))

    def evicted(self, at: float, tokens: int, idle_tokens: int | None = None) -> None:
        self._report(Evicted(at, self._shape, tokens, idle_tokens))

    def cleared(self, at: float) -> None:
        self._report(Cleared(at))


def _marks(tokens: "array[int]", state: int) -> tuple[bytes, int]:
    """Each piece's hash is the key for the next, and half of it is the piece's mark."""
    data, size = tokens.tobytes(), PIECE * tokens.itemsize
    ends = range(size, len(data) + 1, size)
    hashes = array("Q", [state := xxh3_64_intdigest(data[end - size : end], state) for end in ends])
    return array("I", hashes.tobytes())[::2].tobytes(), state


def _hash(value: object) -> int:
    return xxh3_64_intdigest(ascii(value).encode(), hash_key())
