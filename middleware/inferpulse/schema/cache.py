"""What an engine reports of its prefix cache, and what a request's body adds. None of it is text.

A prompt is cut into pieces of `PIECE` tokens. Each piece has a mark: a keyed hash of it and of all
that comes before it. So two prompts have a prefix in common as far as they have marks in common.
"""

from typing import Literal

from msgspec import Struct

PIECE = 16
MARK_BYTES = 4
# An outline hashes the text of a part in blocks of this many bytes.
BLOCK_BYTES = 256
# The sizes on a curve, as multiples of the real cache.
SIZES = (0.25, 0.375, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12, 16)

# `lru` drops what was used least recently, and `other_policy` chooses in another way. In the last
# two a prefix can be missed though it is held, or found though it was dropped.
CacheKind = Literal["lru", "other_policy", "hybrid_cache", "offload"]
OtherReason = Literal[
    "partial_block",
    "reset",
    "being_computed",
    "bypassed",
    "template",
    "hybrid_cache",
    "offload",
    "other_rank",
    "forgotten",
    "unknown",
]


class CacheShape(Struct, array_like=True, frozen=True, gc=False):
    """One rank's cache."""

    capacity_tokens: int
    block_size: int
    kind: CacheKind = "lru"
    # Speculation can keep this many tokens at the end of a prefix from being reused.
    margin_tokens: int = 0


class _Report(Struct, array_like=True, gc=False, tag=True):
    at: float


class LookedUp(_Report):
    """A sequence was scheduled for the first time."""

    key: int | str
    shape: CacheShape
    # Marks can be compared only if they were made with the same key.
    key_id: int
    # A hash of what keeps equal prompts apart, such as a salt or an adapter.
    namespace: int
    marks: bytes
    # Of the whole prompt, with the tokens that fill no piece.
    digest: int
    prompt_tokens: int
    cached_tokens: int
    # The most that the request allows to be reused.
    limit: int


class Released(_Report):
    """The sequence has ended, and its first `tokens` stay in the cache."""

    key: int | str
    # Those that follow its prompt's.
    marks: bytes
    tokens: int


class Evicted(_Report):
    shape: CacheShape
    tokens: int
    # The cached tokens that are left, and that no sequence is using.
    idle_tokens: int | None


class Cleared(_Report):
    pass


CacheReport = LookedUp | Released | Evicted | Cleared


class Outline(Struct, array_like=True, gc=False):
    """A chat request's parts: a `system` field, its leading system messages, its tools, and the
    other messages. A part that it lacks is empty."""

    # Arrays of 8 and 4 bytes for each part.
    hashes: bytes
    sizes: bytes
    # For each of the first parts, 4 bytes for each block, counted from the part's end.
    blocks: list[bytes]
    # The place of the first of the other messages.
    dialogue: int
