"""Raises and clears the conditions that follow from failures, OOMs and device faults."""

from threading import RLock
from typing import Any

from inferpulse.common.clock import Clock
from inferpulse.schema.codes import Condition
from inferpulse.schema.conditions import DEVICE_CONDITIONS
from inferpulse.schema.fault import classify_failure
from inferpulse.server.link.events import Events
from inferpulse.server.node.availability import Availability
from inferpulse.server.requests.state import RequestState, Verdict

FAILURE_STREAK = 5
COOL_DOWN_S = 60.0


class FaultConditions:
    def __init__(self, events: Events, clock: Clock, lock: RLock, availability: Availability):
        self._lock = lock
        self._now = clock.monotonic
        self._availability = availability
        self._failures = 0
        self._expiries: dict[Condition, float] = {}
        # An app can emit these too.
        events.consume(["out_of_memory_condition"], lambda *_: self.ran_out_of_memory())
        events.consume(["fatal_native_failure"], lambda *_: availability.set("engine_dead", True))
        events.consume(DEVICE_CONDITIONS, self._on_device_event)

    def tick(self, now: float) -> None:
        with self._lock:
            self._clear([name for name, expiry in self._expiries.items() if now >= expiry])

    def request_ended(self, state: RequestState, verdict: Verdict) -> None:
        if verdict.outcome == "completed":
            self._failures = 0
            if self._expiries:
                self._clear(list(self._expiries))
        elif verdict.outcome == "failed":
            known = verdict.reason, state.status_code, state.response.fault, state.error_type
            if classify_failure(*known) == "node":
                self._failures += 1
                if self._failures >= FAILURE_STREAK:
                    self._raise("failure_streak")

    def ran_out_of_memory(self) -> None:
        with self._lock:
            self._raise("out_of_memory")

    def set_device(self, device: str, current: Condition | None) -> None:
        changes = {name: name == current for name in DEVICE_CONDITIONS.values() if name}
        self._availability.update(changes, device)

    def _on_device_event(self, kind: str, data: dict[str, Any]) -> None:
        self.set_device(data["device"] or "", DEVICE_CONDITIONS[kind])

    def _raise(self, condition: Condition) -> None:
        self._expiries[condition] = self._now() + COOL_DOWN_S
        self._availability.set(condition, True)

    def _clear(self, conditions: list[Condition]) -> None:
        for condition in conditions:
            del self._expiries[condition]
        if "failure_streak" in conditions:
            self._failures = 0
        if conditions:
            self._availability.update(dict.fromkeys(conditions, False))
