"""What is known of one device: its health, its readings and its faults."""

from collections import Counter, deque
from typing import Any

import msgspec
from msgspec.structs import asdict

from inferpulse.devices.health import DeviceHealth, DeviceStatus
from inferpulse.devices.reading import Identity, Reading
from inferpulse.events.codes import DeviceReason

HISTORY_READINGS = 120
MAX_XID_NUMBERS = 64
_NOT_SHOWN = ("lost", "reset_required", "recovery_is_reset", "invalid")


class SharedDevice(msgspec.Struct):
    """What the worker that reads a device tells the others."""

    identity: Identity
    status: DeviceStatus
    reasons: list[DeviceReason]
    reading: Reading
    newest: tuple[float, Reading] | None
    xids: dict[int, int]
    invalid_readings: dict[str, int] = {}


class Device:
    def __init__(self, identity: Identity) -> None:
        self.identity = identity
        self.health = DeviceHealth(identity.id)
        # Empty while the driver is silent: an old value must not pass for a current one.
        self.reading = Reading()
        # With the Unix time of each.
        self.history: deque[tuple[float, Reading]] = deque(maxlen=HISTORY_READINGS)
        self.xids: Counter[int] = Counter()
        self.invalid_readings: Counter[str] = Counter()
        # Whether the node has ever been seen to hold memory on it.
        self.was_used = False

    def take(self, reading: Reading, unix_time: float) -> None:
        self.reading = reading
        self.was_used |= bool(reading.memory_own_bytes)
        self.invalid_readings.update(reading.invalid)
        if not (reading.empty or reading.lost):
            self.history.append((unix_time, reading))

    def count_fault(self, number: int) -> None:
        if number in self.xids or len(self.xids) < MAX_XID_NUMBERS:
            self.xids[number] += 1

    def forget_state(self) -> None:
        """Its history and its counts stay."""
        self.reading, self.health = Reading(), DeviceHealth(self.identity.id)

    def share(self) -> SharedDevice:
        newest = self.history[-1] if self.history else None
        status, reasons = self.health.status, self.health.reasons
        counts = dict(self.xids), dict(self.invalid_readings)
        return SharedDevice(self.identity, status, reasons, self.reading, newest, *counts)

    def copy_from(self, shared: SharedDevice) -> None:
        self.health.copy_status(shared.status, shared.reasons)
        self.reading, self.xids = shared.reading, Counter(shared.xids)
        self.invalid_readings = Counter(shared.invalid_readings)
        if shared.newest and not (self.history and self.history[-1] == shared.newest):
            self.history.append(shared.newest)

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.identity.id,
            "index": self.identity.index,
            "name": self.identity.name,
            "parent": self.identity.parent,
            "status": self.health.status,
            "reasons": self.health.reasons,
            **_reading_json(self.reading),
            "workload": self.reading.workload,
            "xids": {str(number): count for number, count in self.xids.items()},
            "invalid_readings": dict(self.invalid_readings),
        }

    def describe_history(self) -> list[dict[str, Any]]:
        return [{"time": at, **_reading_json(reading)} for at, reading in self.history]


def _reading_json(reading: Reading) -> dict[str, Any]:
    return {name: value for name, value in asdict(reading).items() if name not in _NOT_SHOWN}
