"""Holds the conditions that are true now, and announces what they add up to."""

from collections.abc import Callable, Collection
from threading import RLock

from inferpulse.events.bus import Bus
from inferpulse.events.codes import Condition
from inferpulse.events.kinds.diagnostic import DegradedOperationEntered, DegradedOperationExited
from inferpulse.events.kinds.node import NodeAcceptingRequests, NodeDegraded, NodeUnavailable
from inferpulse.node.conditions import Health, assess


class Availability:
    def __init__(
        self,
        bus: Bus,
        lock: RLock,
        unready_on: Collection[Condition],
        restart_on: Collection[Condition],
    ) -> None:
        self._bus = bus
        self._lock = lock
        self._on_change: list[Callable[[Health], None]] = []
        self._on_own_change: list[Callable[[Collection[Condition]], None]] = []
        self._peer_conditions: Collection[Condition] = frozenset()
        self._escalations = unready_on, restart_on
        # A condition holds while it has a subject: a check's name, a device's UUID, or "".
        self._subjects: dict[Condition, set[str]] = {"starting": {""}}
        self._degraded_at = 0.0
        self.health = assess(self._subjects)

    def on_change(self, callback: Callable[[Health], None]) -> None:
        """It is called under the lock, and must not block."""
        self._on_change.append(callback)

    def on_own_change(self, callback: Callable[[Collection[Condition]], None]) -> None:
        """The same for this worker's own conditions. It is also called at once."""
        with self._lock:
            self._on_own_change.append(callback)
            callback(self._subjects.keys())

    def holds(self, condition: Condition) -> bool:
        """In this worker."""
        return condition in self._subjects

    def subjects(self, condition: Condition) -> list[str]:
        with self._lock:
            return sorted(self._subjects.get(condition, ()))

    def set(self, condition: Condition, holds: bool, subject: str = "") -> None:
        if holds != (subject in self._subjects.get(condition, ())):
            self.update({condition: holds}, subject)

    def update(self, changes: dict[Condition, bool], subject: str = "") -> None:
        """Change several conditions in one step, so that no status in between is announced."""
        with self._lock:
            for condition, holds in changes.items():
                subjects = self._subjects.pop(condition, set())
                if remaining := (subjects | {subject} if holds else subjects - {subject}):
                    self._subjects[condition] = remaining
            for notify in self._on_own_change:
                notify(self._subjects.keys())
            self._reassess()

    def set_peer_conditions(self, conditions: Collection[Condition]) -> None:
        """Those that hold in the node's other workers."""
        with self._lock:
            if conditions != self._peer_conditions:
                self._peer_conditions = conditions
                self._reassess()

    def _reassess(self) -> None:
        conditions = {*self._subjects, *self._peer_conditions}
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
        for notify in self._on_change:
            notify(now)
