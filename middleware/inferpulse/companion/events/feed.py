"""One reader's events: those that were kept since its position, and then each new one."""

from collections.abc import Callable
from typing import NamedTuple

from inferpulse.companion.events.bus import Bus
from inferpulse.companion.events.subscription import Subscription
from inferpulse.schema.event import Event, Filter


class FeedOptions(NamedTuple):
    only: Filter
    # The instance and `seq` of the last event that the reader had.
    position: tuple[str, int] | None
    replay: bool


class Feed:
    def __init__(
        self, bus: Bus, name: str, options: FeedOptions, wake: Callable[[], object]
    ) -> None:
        self.subscription = Subscription(
            name, wake, options.only.accepts, disconnect_when_full=True
        )
        # Why events are missing, until the reader has been told.
        self.gaps: list[str] = []
        self._bus = bus
        self._wake = wake
        self._options = options

    def open(self) -> tuple[list[Event], str | None]:
        """Returns the replayed events, and why some are missing, if so. Later events arrive in
        `subscription`."""
        bus, options, gap = self._bus, self._options, None
        after = 0 if options.replay else None
        if options.position is not None:
            instance, after = options.position
            if instance != bus.instance or after > bus.seq:
                after, gap = 0, "restarted"
        past = bus.subscribe(self.subscription, after)
        events = list(filter(options.only.accepts, past.events))
        return events, gap or ("expired" if past.expired else None)

    def note_gap(self, reason: str) -> None:
        self.gaps.append(reason)
        self._wake()
