"""One reader's events: those that were kept since its position, and then each new one."""

from collections.abc import Callable
from typing import NamedTuple

from inferpulse.events.bus import Bus
from inferpulse.events.event import Event
from inferpulse.events.subscription import Filter, Subscription


class FeedOptions(NamedTuple):
    only: Filter
    # The last `seq` that the reader had, by instance.
    position: dict[str, int] | None
    replay: bool


class Feed:
    def __init__(
        self, bus: Bus, name: str, options: FeedOptions, wake: Callable[[], object]
    ) -> None:
        self.subscription = Subscription(name, wake, self._accepts, disconnect_when_full=True)
        self._bus = bus
        self._options = options
        self._gaps: list[str] = []

    async def open(self) -> list[Event]:
        """Returns the replayed events. Later ones arrive in `subscription`."""
        bus, options = self._bus, self._options
        after = 0 if options.replay else None
        if options.position is not None:
            after = options.position.get(bus.instance)
            if after is None or after > bus.seq:
                after, self._gaps = 0, ["restarted"]
        past = bus.subscribe(self.subscription, after)
        if past.expired and not self._gaps:
            self._gaps.append("expired")
        return list(filter(self._accepts, past.events))

    def id_after(self, event: Event) -> bytes:
        """The position of a reader who has had this event. Call it for each, in order."""
        return b"%b-%d" % (event.instance.encode(), event.seq)

    def take_gaps(self) -> list[str]:
        """Why events are missing. Call it when all that was queued has been passed on."""
        gaps, self._gaps = self._gaps, []
        return gaps

    async def catch_up(self) -> None:
        """Let what has been published reach `subscription`, before that is closed."""

    def close(self) -> None:
        self.subscription.close()

    def _accepts(self, event: Event) -> bool:
        return self._options.only.accepts(event)
