"""The facts that a companion in another process has not saved, ready to be sent again."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from inferpulse.common.channel import encode, frame
from inferpulse.schema.facts import Fact
from inferpulse.schema.messages import Batch

# Past this, the oldest are dropped.
MAX_KEPT_BYTES = 32 * 1024 * 1024
_UNENCODABLE = (TypeError, ValueError, OverflowError)


class _Kept(NamedTuple):
    # The number of the fact that follows its last.
    end: int
    frame: bytes


class FactLog:
    """For one thread at a time."""

    def __init__(self, on_error: Callable[[str, Exception], None]) -> None:
        self.unsent: deque[_Kept] = deque()
        # Of facts, those that were dropped before they could be sent.
        self.lost = 0
        self._on_error = on_error
        self._sent: deque[_Kept] = deque()
        self._bytes = self._taken_until = 0

    def add(self, batch: Batch) -> Batch:
        """Returns the batch, less any fact that cannot be encoded."""
        try:
            data = frame(batch)
        except _UNENCODABLE as error:
            self._on_error("facts", error)
            data = frame(batch := replace(batch, facts=list(filter(_can_encode, batch.facts))))
        self.unsent.append(_Kept(batch.first + len(batch.facts), data))
        self._bytes += len(data)
        while self._bytes > MAX_KEPT_BYTES:
            dropped = (self._sent or self.unsent).popleft()
            self._bytes -= len(dropped.frame)
            self.lost += max(dropped.end - self._taken_until, 0)
            self._taken_until = max(dropped.end, self._taken_until)
        return batch

    def take(self) -> bytes:
        """The next batch to send."""
        self._sent.append(kept := self.unsent.popleft())
        self._taken_until = max(kept.end, self._taken_until)
        return kept.frame

    def forget(self, saved: int) -> None:
        while self._sent and self._sent[0].end <= saved:
            self._bytes -= len(self._sent.popleft().frame)

    def rewind(self) -> None:
        """For a new companion."""
        self.unsent.extendleft(reversed(self._sent))
        self._sent.clear()


def _can_encode(fact: Fact) -> bool:
    try:
        encode(fact)
    except _UNENCODABLE:
        return False
    return True
