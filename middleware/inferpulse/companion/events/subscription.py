"""One reader's bounded queue, and what it loses first when it falls behind."""

import threading
from collections import Counter, deque
from collections.abc import Callable

from inferpulse.schema.codes import Delivery
from inferpulse.schema.event import Event
from inferpulse.schema.payload import Kind

QUEUE_LIMIT = 8192
# How full the queue may be for a class to enter, so that no class crowds out a more important one.
_MAX_FILL_BY_CLASS: dict[Delivery, float] = {
    "progress": 0.5,
    "diagnostic": 0.75,
    "state": 0.75,
    "terminal": 1,
}


class Subscription:
    def __init__(
        self,
        name: str,
        wake: Callable[[], object],
        accepts: Callable[[Event], bool] | None = None,
        *,
        internal: bool = False,
        disconnect_when_full: bool = False,
        limit: int = QUEUE_LIMIT,
        downstream_fullness: Callable[[], float] = lambda: 0.0,
    ) -> None:
        """`wake` must not block. It is called when the queue stops being empty, and on close.
        `downstream_fullness` is that of a further queue, which this one's reader feeds."""
        self.name = name
        self.accepts = accepts
        self.internal = internal
        self.closed = False
        self.disconnected = False
        self.lost = 0
        self._downstream_fullness = downstream_fullness
        self._unreported: Counter[Delivery] = Counter()
        self._wake = wake
        self._disconnect_when_full = disconnect_when_full
        self._limit = limit
        self._queue: deque[tuple[Event, Kind]] = deque()
        self._lock = threading.RLock()

    @property
    def fullness(self) -> float:
        return max(len(self._queue) / self._limit, self._downstream_fullness())

    def offer(self, event: Event, kind: Kind) -> None:
        if self.closed or not (self.accepts is None or self.accepts(event)):
            return
        with self._lock:
            size = len(self._queue)
            if size >= self._limit * _MAX_FILL_BY_CLASS[kind.delivery] and not self._make_room(
                kind
            ):
                self._count_loss(kind)
                return
            self._queue.append((event, kind))
        if size == 0:
            self._wake()

    def take(self, most: int = 256) -> list[Event]:
        """The oldest events. Call until it returns none, then wait for `wake`."""
        with self._lock:
            return [self._queue.popleft()[0] for _ in range(min(most, len(self._queue)))]

    def take_losses(self) -> Counter[Delivery]:
        with self._lock:
            losses, self._unreported = self._unreported, Counter()
            return losses

    def close(self) -> None:
        """Take no more events. Those already queued can still be read."""
        self.closed = True
        self._wake()

    def _make_room(self, kind: Kind) -> bool:
        if self._disconnect_when_full and len(self._queue) >= self._limit:
            self.disconnected = True
            self.close()
            return False
        if not _is_undroppable(kind):
            return False
        if len(self._queue) >= self._limit:
            spare = (i for i, (_, queued) in enumerate(self._queue) if not _is_undroppable(queued))
            position = next(spare, 0)
            self._count_loss(self._queue[position][1])
            del self._queue[position]
        return True

    def _count_loss(self, kind: Kind) -> None:
        self.lost += 1
        self._unreported[kind.delivery] += 1


def _is_undroppable(kind: Kind) -> bool:
    return kind.clears or kind.name == "events_dropped_by_class"
