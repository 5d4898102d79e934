"""Measures a prompt from its body, before it is tokenized, and marks its prefixes for admission."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from inferpulse.common.hash_key import hash_key

# Blocks are small at first, where a part of one is a noticeable share of the prompt.
_SMALL_BLOCK, _SMALL_UNTIL, _LARGE_BLOCK = 256, 64 * 1024, 2048
# An image or a clip takes about as many tokens as this much text, however large its file is.
_MEDIA_BYTES = 2048
# By a word that is quick to search for. No run holds the start of another, so time is linear.
_INLINE_MEDIA = {
    b";base64,": re.compile(rb';base64,[^"; ]{%d,}' % _MEDIA_BYTES),
    b'"data"': re.compile(rb'"data": ?"[^" ]{%d,}' % _MEDIA_BYTES),
}
_is_token_ids = re.compile(rb"\[[\s\[]*\d").match


class PromptText(NamedTuple):
    # Its bytes, without the rest of the body. Inline media count as a fixed amount.
    size: int = 0
    # Known where the prompt is given as token ids.
    tokens: int | None = None
    # A keyed hash of each block and of all before it, and the offset at which each block ends.
    marks: Sequence[int] = ()
    ends: Sequence[int] = ()

    def share_of(self, blocks: int) -> float:
        """Of the prompt, in that many of its first blocks."""
        return self.ends[blocks - 1] / self.size if blocks else 0.0


def measure_prompt(parts: Sequence[Any], namespace: object, *, with_marks: bool) -> PromptText:
    """`parts` are raw JSON, in the order in which a template renders them. Prompts share marks only
    within a `namespace`."""
    texts = list(map(_without_media, parts))
    tokens = texts[0].count(b",") + 1 if len(texts) == 1 and _is_token_ids(texts[0]) else None
    if not with_marks:
        return PromptText(sum(map(len, texts)), tokens)
    # A block also ends with each part, as the conversation's last turn did.
    ends, size = list[int](), 0
    for text in texts:
        start, size = size, size + len(text)
        ends += range(start + _SMALL_BLOCK, min(size, _SMALL_UNTIL), _SMALL_BLOCK)
        ends += range(max(start, _SMALL_UNTIL) + _LARGE_BLOCK, size, _LARGE_BLOCK)
        ends.append(size)
    whole, mark = b"".join(texts), xxh3_64_intdigest(ascii(namespace).encode(), hash_key())
    blocks = itertools.pairwise([0, *ends])
    marks = [mark := xxh3_64_intdigest(whole[start:end], mark) for start, end in blocks]
    return PromptText(size, tokens, marks, ends)


def _without_media(part: Any) -> bytes:
    text = bytes(part)
    for word, media in _INLINE_MEDIA.items() if len(text) > _MEDIA_BYTES else ():
        text = media.sub(_stand_in, text) if word in text else text
    return text


def _stand_in(media: re.Match[bytes]) -> bytes:
    return (b"%d" % xxh3_64_intdigest(media[0], hash_key())).ljust(_MEDIA_BYTES)
