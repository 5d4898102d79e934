"""Holds the conditions that are true now, and the health that they add up to."""

from collections.abc import Callable, Collection
from threading import RLock

from inferpulse.schema.codes import Condition
from inferpulse.schema.conditions import Health, assess


class Availability:
    def __init__(
        self, lock: RLock, unready_on: Collection[Condition], restart_on: Collection[Condition]
    ) -> None:
        self._lock = lock
        self._on_change: list[Callable[[Health], None]] = []
        self._on_own_change: list[Callable[[Collection[Condition]], None]] = []
        self._peer_conditions: Collection[Condition] = frozenset()
        self._escalations = unready_on, restart_on
        # A condition holds while it has a subject: a check's name, a device's UUID, or "".
        self._subjects: dict[Condition, set[str]] = {"starting": {""}}
        self.health = assess(self._subjects)

    def on_change(self, callback: Callable[[Health], None]) -> None:
        """It is called under the lock, and must not block."""
        self._on_change.append(callback)

    def on_own_change(self, callback: Callable[[Collection[Condition]], None]) -> None:
        """The same for this worker's own conditions."""
        self._on_own_change.append(callback)

    def own_conditions(self) -> list[Condition]:
        with self._lock:
            return list(self._subjects)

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
            before = set(self._subjects)
            for condition, holds in changes.items():
                subjects = self._subjects.pop(condition, set())
                if remaining := (subjects | {subject} if holds else subjects - {subject}):
                    self._subjects[condition] = remaining
            before_health, self.health = self.health, self._assess()
            for notify in self._on_own_change if before != self._subjects.keys() else ():
                notify(self._subjects.keys())
            self._tell_if_changed(before_health)

    def set_peer_conditions(self, conditions: Collection[Condition]) -> None:
        """Those that hold in the node's other workers."""
        with self._lock:
            if conditions != self._peer_conditions:
                self._peer_conditions = conditions
                before, self.health = self.health, self._assess()
                self._tell_if_changed(before)

    def _assess(self) -> Health:
        return assess({*self._subjects, *self._peer_conditions}, *self._escalations)

    def _tell_if_changed(self, before: Health) -> None:
        for notify in self._on_change if self.health != before else ():
            notify(self.health)
