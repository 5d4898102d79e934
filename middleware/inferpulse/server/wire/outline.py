"""Keyed hashes of a chat request's parts, from which the companion learns which one changed."""

from array import array
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest, xxh32_digest

from inferpulse.common.hash_key import hash_key
from inferpulse.schema.cache import BLOCK_BYTES, Outline

MAX_MESSAGES = 2048
# For all parts together. They show how much of a part that has changed is still the same.
MAX_BLOCKS = 512
_MAX_SYSTEM_MESSAGES = 16


class _Message(msgspec.Struct, gc=False):
    role: object = None


_decode_message = msgspec.json.Decoder(_Message).decode


def outline_of(
    system: msgspec.Raw | None, tools: msgspec.Raw | None, messages: Sequence[msgspec.Raw]
) -> Outline | None:
    if not 0 < len(messages) <= MAX_MESSAGES:
        return None
    leading = 0
    while leading < min(len(messages), _MAX_SYSTEM_MESSAGES) and _is_system(messages[leading]):
        leading += 1
    parts: list[Any] = [system or b"", *messages[:leading], tools or b"", *messages[leading:]]
    key, blocks, left = hash_key(), [], MAX_BLOCKS
    for part in parts[: leading + 4]:
        view, seed = memoryview(part), key >> 32
        ends = range(len(view), BLOCK_BYTES - 1, -BLOCK_BYTES)[:left]
        blocks.append(b"".join([xxh32_digest(view[end - BLOCK_BYTES : end], seed) for end in ends]))
        left -= len(ends)
    hashes = array("Q", map(xxh3_64_intdigest, parts, repeat(key)))
    return Outline(hashes.tobytes(), array("I", map(len, parts)).tobytes(), blocks, leading + 2)


def _is_system(message: msgspec.Raw) -> bool:
    try:
        return _decode_message(message).role in ("system", "developer")
    except ValueError:
        return False
