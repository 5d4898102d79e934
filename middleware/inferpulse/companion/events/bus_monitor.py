"""Turns the bus's own losses and backlogs into counters and `event_system` events."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from inferpulse.companion.events.bus import Bus
from inferpulse.companion.events.subscription import Subscription
from inferpulse.companion.restorable import Restorable
from inferpulse.schema.codes import Delivery
from inferpulse.schema.kinds import event_system

HIGH_MARK = 0.5
LOW_MARK = 0.25


class BusMonitor(Restorable):
    """Call `report` at most once a second."""

    SAVED = ("_coalesced", "_dropped")

    def __init__(self, bus: Bus, count_coalesced: Callable[[], int]) -> None:
        self._bus = bus
        self._count_coalesced = count_coalesced
        self._coalesced = 0
        self._dropped: Counter[Delivery] = Counter()
        self._behind: set[Subscription] = set()

    def report(self) -> None:
        bus = self._bus
        losses = bus.take_losses()
        if losses.dropped:
            self._dropped = sum(map(Counter, losses.dropped.values()), self._dropped)
            bus.publish(event_system.EventsDroppedByClass(losses.dropped), "bus")
        self._report_backlogs(bus.subscriptions)
        if losses.disconnected:
            bus.publish(event_system.SubscriberDisconnected(losses.disconnected), "bus")
        if updates := self._count_coalesced() - self._coalesced:
            self._coalesced += updates
            bus.publish(event_system.EventsCoalesced(updates), "bus")
        if losses.last_reducer_error is not None:
            failed = event_system.ReducerError(losses.reducer_errors, *losses.last_reducer_error)
            bus.publish(failed, "bus")

    def snapshot(self) -> dict[str, Any]:
        return {
            "published": self._bus.seq,
            "coalesced": self._coalesced,
            "dropped": dict(self._dropped),
            "subscribers": sum(not (s.closed or s.internal) for s in self._bus.subscriptions),
        }

    def _report_backlogs(self, subscriptions: tuple[Subscription, ...]) -> None:
        before = self._behind
        self._behind = {
            s for s in subscriptions if s.fullness >= (LOW_MARK if s in before else HIGH_MARK)
        }
        if lagging := sorted(s.name for s in self._behind - before if not s.internal):
            self._bus.publish(event_system.SubscriberLagging(lagging), "bus")
        if any(s.internal for s in self._behind ^ before):
            queues = sorted(s.name for s in self._behind if s.internal)
            self._bus.publish(event_system.IngressQueuePressure(queues), "bus")
