"""Raises and clears the conditions that follow from events: failures, OOMs and device faults."""

from collections.abc import Callable
from threading import RLock

from inferpulse.events.bus import Bus
from inferpulse.events.codes import Condition
from inferpulse.events.event import Event
from inferpulse.node.availability import Availability

FAILURE_STREAK = 5
COOL_DOWN_S = 60.0

_DEVICE_CONDITIONS: dict[str, Condition | None] = {
    "device_degraded": "device_degraded",
    "device_unavailable": "device_needs_reset",
    "device_lost": "device_lost",
    "device_recovered": None,
}


class FaultConditions:
    def __init__(
        self, bus: Bus, lock: RLock, availability: Availability, is_ours: Callable[[str], bool]
    ) -> None:
        self._lock = lock
        self._now: Callable[[], float] = bus.clock.monotonic
        self._availability = availability
        # A fault on a device that may not be ours must not refuse work.
        self._is_ours = is_ours
        self._driver_faults: dict[str, Condition] = {}
        self._failures = 0
        self._expiries: dict[Condition, float] = {}
        bus.consume(["request_completed"], self._on_success)
        bus.consume(["request_failed"], self._on_failure)
        bus.consume(["out_of_memory_condition"], lambda _: self._raise("out_of_memory"))
        bus.consume(["fatal_native_failure"], self._on_death)
        bus.consume(_DEVICE_CONDITIONS, self._on_device)

    def tick(self, now: float) -> None:
        with self._lock:
            self._clear([name for name, expiry in self._expiries.items() if now >= expiry])
            for device in list(self._driver_faults):  # which devices are ours can be learnt late
                self._judge_driver_fault(device)

    def forget_device(self, device: str) -> None:
        self._driver_faults.pop(device, None)
        self._set_device(device, None)

    def _on_success(self, event: Event) -> None:
        self._failures = 0
        if self._expiries:
            self._clear(list(self._expiries))

    def _on_failure(self, event: Event) -> None:
        if event.data["fault"] != "node":
            return
        self._failures += 1
        if self._failures >= FAILURE_STREAK:
            self._raise("failure_streak")

    def _on_death(self, event: Event) -> None:
        self._availability.set("engine_dead", True)

    def _on_device(self, event: Event) -> None:
        device, current = event.data["device"] or "", _DEVICE_CONDITIONS[event.kind]
        if current is not None and event.source == "nvml":
            self._driver_faults[device] = current
            self._judge_driver_fault(device)
        else:
            self._driver_faults.pop(device, None)
            self._set_device(device, current)

    def _judge_driver_fault(self, device: str) -> None:
        fault = self._driver_faults[device]
        self._set_device(device, fault if self._is_ours(device) else "device_degraded")

    def _set_device(self, device: str, current: Condition | None) -> None:
        changes = {name: name == current for name in _DEVICE_CONDITIONS.values() if name}
        self._availability.update(changes, device)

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
