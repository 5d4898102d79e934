"""Turns the bus's own losses and backlogs into counters and `event_system` events."""

from collections import Counter
from typing import Any

from inferpulse.events.bus import Bus
from inferpulse.events.codes import Delivery
from inferpulse.events.kinds import event_system
from inferpulse.events.subscription import Subscription

HIGH_MARK = 0.5
LOW_MARK = 0.25


class BusMonitor:
    """Call `report` at most once a second."""

    def __init__(self, bus: Bus) -> None:
        self.coalesced = 0
        self.dropped: Counter[Delivery] = Counter()
        self._bus = bus
        self._reported_coalesced = 0
        self._reported_reducer_errors = 0
        self._behind: set[Subscription] = set()

    def report(self) -> None:
        bus = self._bus
        with bus.lock:
            subscriptions = bus.subscriptions
            bus.subscriptions = tuple(s for s in subscriptions if not s.closed)
            self._report_losses(subscriptions)
            self._report_backlogs(bus.subscriptions)
            if cut_off := [s.name for s in subscriptions if s.disconnected]:
                bus.publish(event_system.SubscriberDisconnected(cut_off), "bus")
            if updates := self.coalesced - self._reported_coalesced:
                self._reported_coalesced = self.coalesced
                bus.publish(event_system.EventsCoalesced(updates), "bus")
            failures = bus.reducer_errors - self._reported_reducer_errors
            if failures and bus.last_reducer_error:
                self._reported_reducer_errors = bus.reducer_errors
                bus.publish(event_system.ReducerError(failures, *bus.last_reducer_error), "bus")

    def snapshot(self) -> dict[str, Any]:
        return {
            "published": self._bus.seq,
            "coalesced": self.coalesced,
            "dropped": dict(self.dropped),
            "subscribers": sum(not (s.closed or s.internal) for s in self._bus.subscriptions),
            "internal_errors": dict(self._bus.errors.counts),
        }

    def _report_losses(self, subscriptions: tuple[Subscription, ...]) -> None:
        losses = dict(self._bus.losses)
        losses.update((s.name, s.unreported) for s in subscriptions)
        dropped = {consumer: dict(counts) for consumer, counts in losses.items() if counts}
        for counts in losses.values():
            self.dropped.update(counts)
            counts.clear()
        if dropped:
            self._bus.publish(event_system.EventsDroppedByClass(dropped), "bus")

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
