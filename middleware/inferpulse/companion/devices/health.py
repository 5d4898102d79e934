"""One device's health: a pure state machine from readings, Xids and time to events."""

from typing import Literal

from inferpulse.companion.devices.reading import Reading
from inferpulse.schema.codes import DeviceReason
from inferpulse.schema.devices import FaultAction
from inferpulse.schema.kinds import resource
from inferpulse.schema.kinds.diagnostic import WarningCleared, WarningRaised
from inferpulse.schema.payload import Payload

DeviceStatus = Literal["unknown", "ok", "degraded", "needs_reset", "lost"]

# An Xid is an event, not a state. It counts for this long, unless the device recovers sooner.
XID_HOLD_S = 60.0
ECC_HOLD_S = 600.0
SLOWDOWN_AFTER_S = 10.0
# A device that has given readings is degraded by this many in a row with no value.
EMPTY_READINGS = 2
# An engine fills the card on purpose, so pressure is a matter of free bytes and never of a share.
LOW_MEMORY_BYTES = 256 * 2**20

# A power cap and software thermal limits are ordinary under load.
SLOWDOWNS = frozenset({"hardware_slowdown", "hardware_thermal", "power_brake"})


class DeviceHealth:
    def __init__(self, device: str) -> None:
        self.device = device
        self.status: DeviceStatus = "unknown"
        self.reasons: list[DeviceReason] = []
        self._reading = Reading()
        self._ready = self._silent = self._slowed = self._low_on_memory = False
        self._xids: dict[FaultAction, tuple[int, float]] = {}
        self._slowdown_changed_at: float | None = None
        self._uncorrected: int | None = None
        self._ecc_until = 0.0
        self._memory_floor: int | None = None
        self._asked_for_reset = False
        self._empty_readings = 0

    def on_reading(self, reading: Reading, now: float) -> list[Payload]:
        events: list[Payload] = []
        if not (self._ready or reading.empty or _is_broken(reading)):
            self._ready = True
            events.append(resource.DeviceReady(self.device, reading.memory_total_bytes))
        self._empty_readings = self._empty_readings + 1 if reading.empty else 0
        # A driver that has been silent is well again only once it gives a value.
        self._silent &= reading.empty and self._ready and self._empty_readings < EMPTY_READINGS
        # A reading with no values clears no fault: the last one still decides.
        if not reading.empty:
            events += self._expire_xids(reading, now)
            self._reading = reading
            self._follow_slowdown(reading, now)
            self._follow_ecc(reading, now)
            events += self._follow_memory(reading)
        return events + self._update_status(now)

    def on_fault(self, xid: int, action: FaultAction, now: float) -> list[Payload]:
        if action == "application":
            return [resource.ComputeFailure(self.device, "xid", xid=xid)]
        is_new = action not in self._xids
        self._xids[action] = xid, now + XID_HOLD_S
        if action == "notice" and is_new:
            return [WarningRaised(f"xid:{self.device}", f"{self.device} reported Xid {xid}")]
        return self._update_status(now)

    def on_silence(self, now: float) -> list[Payload]:
        self._silent = True
        return self._update_status(now)

    def _expire_xids(self, reading: Reading, now: float) -> list[Payload]:
        came_back = _is_broken(self._reading) and not _is_broken(reading)
        over = [action for action, (_, until) in self._xids.items() if came_back or now >= until]
        for action in over:
            del self._xids[action]
        return [WarningCleared(f"xid:{self.device}")] if "notice" in over else []

    def _follow_slowdown(self, reading: Reading, now: float) -> None:
        """Debounced: a slowdown must last `SLOWDOWN_AFTER_S` to be raised or cleared."""
        if bool(SLOWDOWNS.intersection(reading.clock_reasons or ())) == self._slowed:
            self._slowdown_changed_at = None
        elif self._slowdown_changed_at is None:
            self._slowdown_changed_at = now
        elif now - self._slowdown_changed_at >= SLOWDOWN_AFTER_S:
            self._slowed, self._slowdown_changed_at = not self._slowed, None

    def _follow_ecc(self, reading: Reading, now: float) -> None:
        count, before = reading.ecc_uncorrected, self._uncorrected
        if count is not None:
            self._uncorrected = count
            if before is not None and count != before:
                # The count falls only when the card is reset.
                self._ecc_until = now + ECC_HOLD_S if count > before else 0.0

    def _follow_memory(self, reading: Reading) -> list[Payload]:
        if (free := reading.memory_free_bytes) is None:
            return []
        if self._memory_floor is None:  # the first reading comes after warm-up
            self._memory_floor = min(LOW_MEMORY_BYTES, free // 2)
        low = free < self._memory_floor * (1.5 if self._low_on_memory else 1)
        if low == self._low_on_memory:
            return []
        self._low_on_memory = low
        kind = resource.MemoryPressureCrossed if low else resource.MemoryPressureCleared
        return [memory_event(kind, self.device, reading)]

    def _assess(self, now: float) -> tuple[DeviceStatus, list[DeviceReason], int | None]:
        reading, xids = self._reading, {action: xid for action, (xid, _) in self._xids.items()}
        if reading.lost or "lost" in xids:
            return "lost", [], xids.get("lost")
        fatal: dict[DeviceReason, object] = {
            "recovery_action": reading.recovery_is_reset,
            "reset_required": reading.reset_required,
            "xid": "reset" in xids,
        }
        if any(fatal.values()):
            return "needs_reset", [name for name in fatal if fatal[name]], xids.get("reset")
        degrading: dict[DeviceReason, object] = {
            "hardware_slowdown": self._slowed,
            "ecc_errors": now < self._ecc_until,
            "row_remap_pending": reading.remap_pending,
            "row_remap_failed": reading.remap_failed,
            "driver_silent": self._silent,
            # A container can lose the driver while its card is well, so this never refuses work.
            "no_readings": self._ready and self._empty_readings >= EMPTY_READINGS,
            "recovery_action": reading.recovery_action,
            "xid": "degraded" in xids,
        }
        if any(degrading.values()):
            return "degraded", [name for name in degrading if degrading[name]], xids.get("degraded")
        return "ok" if self._ready else "unknown", [], None

    def _update_status(self, now: float) -> list[Payload]:
        status, reasons, xid = self._assess(now)
        before = self.status, self.reasons
        self.status, self.reasons = status, reasons
        self._asked_for_reset |= _wants_reset(self._reading)
        if (status, reasons) == before:
            return []
        if status == "lost":
            return [resource.DeviceLost(self.device, xid)]
        if status == "needs_reset":
            return [resource.DeviceUnavailable(self.device, reasons, xid)]
        events: list[Payload] = [resource.DeviceReset(self.device)] if self._asked_for_reset else []
        self._asked_for_reset = False
        if status == "degraded":
            events.append(resource.DeviceDegraded(self.device, reasons, xid))
        elif before[0] not in ("unknown", "ok"):
            events.append(resource.DeviceRecovered(self.device))
        return events


def memory_event(kind: type[resource.Memory], device: str, reading: Reading) -> resource.Memory:
    return kind(
        device,
        "device",
        reading.memory_used_bytes,
        reading.memory_total_bytes,
        reading.memory_own_bytes,
        reading.memory_neighbour_bytes,
        reading.neighbour_pid,
    )


def _wants_reset(reading: Reading) -> bool:
    return reading.reset_required or reading.recovery_is_reset


def _is_broken(reading: Reading) -> bool:
    return reading.lost or _wants_reset(reading)
