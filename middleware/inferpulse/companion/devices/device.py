"""What is known of one device: its health, its readings and its faults."""

from collections import Counter, deque
from typing import Any

from msgspec.structs import asdict

from inferpulse.companion.devices.health import DeviceHealth
from inferpulse.companion.devices.reading import Identity, Reading

HISTORY_READINGS = 120
MAX_XID_NUMBERS = 64
_NOT_SHOWN = ("lost", "reset_required", "recovery_is_reset", "invalid")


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
