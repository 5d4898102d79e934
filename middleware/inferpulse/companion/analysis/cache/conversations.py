"""Finds a request's earlier turn, and how much of it was lost to a change before it."""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import accumulate, islice
from typing import NamedTuple

from msgspec import Struct

from inferpulse.schema.cache import BLOCK_BYTES, Outline

MAX_BYTES = 16 * 2**20
# Besides its parts and blocks, with its place in the index.
_TURN_BYTES = 1400
# A client may rewrite this many messages at the end of a turn, as when it moves a cache marker.
_REWRITTEN = 3
_CANDIDATES = 4
# This many messages in the same places are no chance, if they have this many bytes.
_MANY, _MANY_BYTES = 4, 1024
# Less than this is in common by chance, or is a template's own ending.
LEAST_TOKENS = 32
_LEAST_SHARED_BYTES = 256


class Turn(Struct, eq=False, gc=False):
    session: str | None
    hashes: "array[int]"
    sizes: "array[int]"
    blocks: list[bytes]
    dialogue: int
    # An estimate for each part. They add up to the prompt.
    tokens: "array[float]"
    # What the index has it under.
    names: list[int] = []

    @property
    def messages(self) -> "array[int]":
        return self.hashes[self.dialogue :]

    def name_of(self, part: int) -> str:
        if part < self.dialogue:
            return "tools" if part == self.dialogue - 1 else "system"
        return f"messages[{part - 2}]"


class Change(NamedTuple):
    tokens: int
    # `None` if the body's parts are the same, and the server has rendered them differently.
    part: str | None


class Conversations:
    def __init__(self) -> None:
        # Oldest first, each with its size.
        self._turns: OrderedDict[Turn, int] = OrderedDict()
        self._index: dict[int, Turn] = {}
        self._bytes = 0

    def follow(
        self, scope: Hashable, session: str | None, outline: Outline, prompt_tokens: int, seen: int
    ) -> Change | None:
        """Only requests of one `scope` can be one conversation. The cache had seen the prompt's
        first `seen` tokens."""
        parts = array("Q", outline.hashes), array("I", outline.sizes), outline.blocks
        turn = Turn(session, *parts, outline.dialogue, array("f"))
        openings = list(accumulate(turn.messages, _joined, initial=hash(scope)))
        related = (one for one in self._candidates(turn, openings) if _is_earlier(one, turn))
        earlier = max(
            islice(related, _CANDIDATES), key=lambda one: _shared(one, turn), default=None
        )
        turn.tokens = _estimate_tokens(turn, prompt_tokens, earlier)
        self._remember(turn, openings, earlier)
        change = None if earlier is None else _compare(earlier, turn, seen)
        if change is None or (tokens := min(change.tokens, prompt_tokens - seen)) < LEAST_TOKENS:
            return None
        return Change(tokens, change.part)

    def _candidates(self, turn: Turn, openings: list[int]) -> Iterator[Turn]:
        """The latest first: those that opened as it does, and those that are known by one of
        its messages."""
        names = [] if turn.session is None else [hash((openings[0], turn.session))]
        for opening, message in zip(reversed(openings), reversed(turn.messages), strict=False):
            names += opening, hash((message, openings[0]))
        return islice(dict.fromkeys(filter(None, map(self._index.get, names))), 4 * _CANDIDATES)

    def _remember(self, turn: Turn, openings: list[int], earlier: Turn | None) -> None:
        count = len(messages := turn.messages)
        if earlier is not None and len(earlier.messages) < count:
            self._forget(earlier)
        turn.names = [openings[n] for n in (count, max(count - _REWRITTEN, 2)) if 0 < n <= count]
        turn.names += (
            hash((last, openings[0])) for last in (*messages[-2:], *messages[_MANY - 1 : _MANY])
        )
        if turn.session is not None:
            turn.names.append(hash((openings[0], turn.session)))
        self._index.update(dict.fromkeys(turn.names, turn))
        self._turns[turn] = size = _TURN_BYTES + 16 * len(turn.hashes) + sum(map(len, turn.blocks))
        self._bytes += size
        while self._bytes > MAX_BYTES:
            self._forget(next(iter(self._turns)))

    def _forget(self, turn: Turn) -> None:
        self._bytes -= self._turns.pop(turn)
        for name in turn.names:
            if self._index.get(name) is turn:
                del self._index[name]


def _joined(opening: int, message: int) -> int:
    return hash((opening, message))


def _is_earlier(old: Turn, new: Turn) -> bool:
    """Whether it is a turn of the same conversation. A system prompt or tools in common are no sign
    of that, and nor is one message: many conversations have `continue`."""
    if old.session is not None and new.session is not None:
        return old.session == new.session
    before, now = old.messages, new.messages
    opening = max(len(before) - _REWRITTEN, 2) if len(now) > len(before) else len(before)
    if before and (before == now[: len(before)] or before[:opening] == now[:opening]):
        return True
    sizes = dict(zip(before, old.sizes[old.dialogue :], strict=True))
    most = sum(sizes.values()) / 2
    # Much of it is in the same place, as when a message was edited or the user went back.
    unmoved = [sizes[one] for one in {a for a, b in zip(before, now, strict=False) if a == b}]
    if len(unmoved) >= (2 if len(now) > len(before) else 3) and sum(unmoved) >= most:
        return True
    if len(unmoved) >= _MANY and sum(unmoved) >= _MANY_BYTES:
        return True
    # Its last message is there, and others too, as when the first ones were dropped.
    if not before or before[-1] not in now:
        return False
    shared = [sizes[message] for message in sizes.keys() & now]
    has_grown = before[-1] != now[-1]
    return len(shared) >= 2 and sum(shared) >= (_LEAST_SHARED_BYTES if has_grown else most)


def _shared(old: Turn, new: Turn) -> int:
    present = set(new.hashes)
    return sum(size for part, size in zip(old.hashes, old.sizes, strict=True) if part in present)


def _estimate_tokens(turn: Turn, prompt_tokens: int, earlier: Turn | None) -> "array[float]":
    """A part keeps the tokens that it had in the turn before, and the others share the rest by
    their size. So the estimates hold where bytes and tokens are not in proportion."""
    known: list[float | None] = [None] * len(turn.hashes)
    if earlier is not None:
        by_hash = dict(zip(earlier.hashes, earlier.tokens, strict=True))
        known = [by_hash.get(part) for part in turn.hashes]
        for place in range(min(len(turn.blocks), len(earlier.blocks))):
            if known[place] is None and 2 * _kept_bytes(earlier, turn, place) > turn.sizes[place]:
                known[place] = earlier.tokens[place] * turn.sizes[place] / earlier.sizes[place]
    left = prompt_tokens - sum(filter(None, known))
    unknown = sum(size for size, tokens in zip(turn.sizes, known, strict=True) if tokens is None)
    if earlier is not None and (left < 0 or not unknown):
        return _estimate_tokens(turn, prompt_tokens, None)
    pairs = zip(turn.sizes, known, strict=True)
    return array("f", [left * size / unknown if n is None else n for size, n in pairs])


def _compare(old: Turn, new: Turn, seen: int) -> Change | None:
    # The earlier prompt's tokens after the point where the two part.
    ends = list(accumulate(old.tokens))
    if (after := ends[-1] - seen) < LEAST_TOKENS:
        return None
    pairs = zip(old.hashes, new.hashes, strict=False)
    differing = [place for place, (before, now) in enumerate(pairs) if before != now]
    if not differing:
        return Change(round(after), None) if len(new.hashes) >= len(old.hashes) else None
    # Some differences never reach the prompt. One that ends far before that point is such a one.
    first = next((n for n in differing if 2 * ends[n] + LEAST_TOKENS >= seen), differing[0])
    present, kept, lost = set(new.hashes[first:]), 0.0, 0.0
    for place in range(first, len(old.hashes)):
        share = 1.0
        if old.hashes[place] not in present:
            share = _kept_bytes(old, new, place) / (old.sizes[place] or 1)
        kept, lost = kept + share * old.tokens[place], lost + (1 - share) * old.tokens[place]
    if kept < LEAST_TOKENS:
        return None
    part = "system" if old.name_of(first) == "system" else new.name_of(first)
    return Change(round(min(max(kept, after - lost), after)), part)


def _kept_bytes(old: Turn, new: Turn, place: int) -> int:
    """Of a part that has changed, those that follow its first change and are the same."""
    if place >= min(len(old.blocks), len(new.blocks)):
        return 0
    blocks = (memoryview(turn.blocks[place]).cast("I") for turn in (old, new))
    same = [before == now for before, now in zip(*blocks, strict=False)]
    # They run from the part's end. What lies before the first change was not lost to it.
    if not all(same):
        del same[len(same) - same[::-1].index(False) :]
    elif (len(same) + 1) * BLOCK_BYTES <= min(old.sizes[place], new.sizes[place]):
        return sum(same) * BLOCK_BYTES  # only its end has blocks
    # The block with the change is mostly the same too, if the next one is.
    return min((sum(same) + 1) * BLOCK_BYTES, old.sizes[place]) if any(same) else 0
