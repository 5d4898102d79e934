"""Holds the conditions that are true now, and announces what they add up to."""

from collections.abc import Callable, Collection

from inferpulse.events.bus import Bus
from inferpulse.events.codes import Condition
from inferpulse.events.kinds.diagnostic import DegradedOperationEntered, DegradedOperationExited
from inferpulse.events.kinds.node import NodeAcceptingRequests, NodeDegraded, NodeUnavailable
from inferpulse.node.conditions import Health, assess


class Availability:
    def __init__(
        self, bus: Bus, unready_on: Collection[Condition], restart_on: Collection[Condition]
    ) -> None:
        self.on_change: list[Callable[[Health], None]] = []
        self.on_own_change: Callable[[], None] = lambda: None
        self._bus = bus
        self._elsewhere: Collection[Condition] = frozenset()
        self._escalations = unready_on, restart_on
        # A condition holds while it has a subject: a check's name, a device's UUID, or "".
        self._subjects: dict[Condition, set[str]] = {"starting": {""}}
        self._degraded_at = 0.0
        self.health = assess(self._subjects)

    @property
    def own_conditions(self) -> Collection[Condition]:
        return self._subjects.keys()

    def holds(self, condition: Condition) -> bool:
        """In this worker."""
        return condition in self._subjects

    def subjects(self, condition: Condition) -> list[str]:
        with self._bus.lock:
            return sorted(self._subjects.get(condition, ()))

    def set(self, condition: Condition, holds: bool, subject: str = "") -> None:
        if holds != (subject in self._subjects.get(condition, ())):
            self.update({condition: holds}, subject)

    def update(self, changes: dict[Condition, bool], subject: str = "") -> None:
        """Change several conditions in one step, so that no status in between is announced."""
        with self._bus.lock:
            for condition, holds in changes.items():
                subjects = self._subjects.pop(condition, set())
                if remaining := (subjects | {subject} if holds else subjects - {subject}):
                    self._subjects[condition] = remaining
            self.on_own_change()
            self._reassess()

    def set_elsewhere(self, conditions: Collection[Condition]) -> None:
        """Those that hold in the node's other workers. The caller holds the lock."""
        if conditions != self._elsewhere:
            self._elsewhere = conditions
            self._reassess()

    def _reassess(self) -> None:
        conditions = {*self._subjects, *self._elsewhere}
        before, self.health = self.health, assess(conditions, *self._escalations)
        if self.health != before:
            self._announce(before, self.health)

    def _announce(self, before: Health, now: Health) -> None:
        publish, time = self._bus.publish, self._bus.clock.monotonic()
        if now.degrading and not before.degrading:
            self._degraded_at = time
            publish(DegradedOperationEntered(now.degrading), "node")
        elif before.degrading and not now.degrading:
            publish(DegradedOperationExited(time - self._degraded_at), "node")
        if now.status == "accepting":
            publish(NodeAcceptingRequests(), "node")
        elif now.status == "degraded":
            publish(NodeDegraded(list(now.reasons)), "node")
        elif now.status == "unavailable":
            publish(NodeUnavailable(list(now.reasons)), "node")
        for notify in self.on_change:
            notify(now)
