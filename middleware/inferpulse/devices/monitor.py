"""Reads the GPUs on a daemon thread, and keeps what others may look at without waiting."""

import itertools
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import asdict

from inferpulse.devices.health import DeviceHealth, DeviceStatus
from inferpulse.devices.nvidia.selection import DeviceSelection, is_ambiguous, select
from inferpulse.devices.nvidia.xids import XidAction
from inferpulse.devices.reading import Identity, Reading
from inferpulse.events.bus import Bus
from inferpulse.events.codes import DeviceReason
from inferpulse.events.kinds.resource import DeviceSelected, Memory
from inferpulse.events.notices import Notices
from inferpulse.events.payload import Payload

if TYPE_CHECKING:
    from inferpulse.devices.nvidia.nvml import Nvml

SILENT_AFTER_S = 5.0
HISTORY_READINGS = 120
MAX_XID_NUMBERS = 64
_LONGEST_WAIT_S = 0.5


@dataclass(slots=True)
class Device:
    identity: Identity
    health: DeviceHealth
    # Empty while the driver is silent: an old value must not pass for a current one.
    reading: Reading = field(default_factory=Reading)
    history: deque[tuple[float, Reading]] = field(
        default_factory=lambda: deque(maxlen=HISTORY_READINGS)
    )
    xids: Counter[int] = field(default_factory=Counter)

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.identity.id,
            "index": self.identity.index,
            "name": self.identity.name,
            "parent": self.identity.parent,
            "status": self.health.status,
            "reasons": self.health.reasons,
            **reading_json(self.reading),
            "xids": {str(number): count for number, count in self.xids.items()},
        }


class SharedDevice(msgspec.Struct):
    """What the worker that reads a device tells the others."""

    identity: Identity
    status: DeviceStatus
    reasons: list[DeviceReason]
    reading: Reading
    newest: tuple[float, Reading] | None
    xids: dict[int, int]


def reading_json(reading: Reading) -> dict[str, Any]:
    return {k: v for k, v in asdict(reading).items() if k not in ("lost", "reset_required")}


class GpuMonitor:
    def __init__(
        self, bus: Bus, notices: Notices, interval: float, xid_actions: Mapping[int, XidAction]
    ) -> None:
        self.devices: list[Device] = []
        # Whether the node is known to use every one of them.
        self.certain = True
        self.first_round = threading.Event()
        self.thread: threading.Thread | None = None
        self._bus = bus
        self._notices = notices
        self._interval = interval
        self._xid_actions = xid_actions
        self._stopped = threading.Event()
        # Real time, whatever the node's clock: it is the driver that is being timed.
        self._heard_at: float | None = None

    def start(self, wanted: DeviceSelection) -> None:
        if wanted.entries == () or self.thread is not None:
            self.first_round.set()
            return
        for device in self.devices:  # mirrored, from a worker that has gone
            device.reading, device.health = Reading(), self._fresh_health(device.identity)
        self._heard_at = time.monotonic()
        self.thread = threading.Thread(
            target=self._run, args=[wanted], name="inferpulse-gpu", daemon=True
        )
        self.thread.start()

    def stop(self) -> None:
        """Does not wait: the thread may be stuck in the driver."""
        self._stopped.set()

    def tick(self, now: float) -> None:
        """From another thread, which is the only place that can notice a hung driver."""
        heard_at = self._heard_at
        if heard_at is None or time.monotonic() - heard_at < SILENT_AFTER_S:
            return
        self._notices.warn("driver_silent", "the NVIDIA driver is not answering", "nvml")
        with self._bus.lock:
            for device in self.devices if self._heard_at == heard_at else ():
                device.reading = Reading()
                self._publish(device.health.on_silence(now))

    def fullest(self) -> Memory:
        """The last memory reading of the device with the least free."""
        readings = [
            (reading.memory_free_bytes, device.identity.id, reading)
            for device in self.devices
            for _, reading in list(device.history)[-1:]
            if reading.memory_free_bytes is not None
        ]
        if not readings:
            return Memory(pool="device")
        _, device_id, reading = min(readings, key=lambda entry: entry[:2])
        return Memory(device_id, "device", reading.memory_used_bytes, reading.memory_total_bytes)

    def share(self) -> list[SharedDevice]:
        return [
            SharedDevice(
                device.identity,
                device.health.status,
                device.health.reasons,
                device.reading,
                device.history[-1] if device.history else None,
                dict(device.xids),
            )
            for device in self.devices
        ]

    def mirror(self, shared: list[SharedDevice]) -> None:
        """In place of reading them. The caller holds the bus's lock."""
        if shared:
            self._adopt([one.identity for one in shared])
        for device, one in itertools.zip_longest(self.devices, shared):
            if one is None:  # nobody reads it just now
                device.reading, device.health = Reading(), self._fresh_health(device.identity)
                continue
            device.health.status, device.health.reasons = one.status, one.reasons
            device.reading, device.xids = one.reading, Counter(one.xids)
            if one.newest and not (device.history and device.history[-1] == one.newest):
                device.history.append(one.newest)

    def _adopt(self, identities: list[Identity]) -> None:
        """A device that is known already keeps its history and its count of Xids."""
        known = {device.identity: device for device in self.devices}
        self.devices = [
            known.get(one) or Device(one, self._fresh_health(one)) for one in identities
        ]

    def _fresh_health(self, identity: Identity) -> DeviceHealth:
        return DeviceHealth(identity.id, self._xid_actions)

    def _run(self, wanted: DeviceSelection) -> None:
        try:
            from inferpulse.devices.nvidia.nvml import DriverError, Nvml

            try:
                nvml = Nvml()
            except DriverError as error:
                if not error.no_driver:  # having no driver is normal for a CPU node
                    self._notices.warn("nvml", f"GPUs cannot be monitored: {error}", "nvml")
                return
            try:
                self._watch(nvml, wanted)
            finally:
                self._heard_at = None
                nvml.close()
        except Exception as error:
            self._bus.errors.note("gpu_monitor", error)
        finally:
            self._heard_at = None
            self._notices.clear("driver_silent", "nvml")
            self.first_round.set()

    def _watch(self, nvml: "Nvml", wanted: DeviceSelection) -> None:
        self._choose(wanted, nvml.find_devices())
        identities = [device.identity for device in self.devices]
        if identities and not nvml.watch_xids(identities):
            message = "Xid events are not available, so faults are found by polling alone"
            self._notices.fallback("xid_events", message, "nvml")
        while self.devices and not self._stopped.is_set():
            for device in self.devices:
                was_broken = device.health.status in ("lost", "needs_reset")
                self._take_reading(device, nvml.read(device.identity))
                if was_broken and device.health.status not in ("lost", "needs_reset"):
                    nvml.watch_xids(identities)  # a reset forgets the registration
            self.first_round.set()
            self._wait_for_xids(nvml, time.monotonic() + self._interval)

    def _choose(self, wanted: DeviceSelection, found: list[Identity]) -> None:
        chosen, bad_entry = select(wanted, found)
        if bad_entry is not None and bad_entry != "-1":
            message = f"no single GPU matches {bad_entry[:80]!r}: the device list ends there"
            self._notices.warn("device_list", message, "nvml")
        self.certain = wanted.certain and not is_ambiguous(
            wanted, found, os.environ.get("CUDA_DEVICE_ORDER")
        )
        if chosen and not self.certain:
            message = (
                "it is not certain which GPUs are in use, so their faults only degrade: set devices"
            )
            self._notices.warn("device_choice", message, "nvml")
        with self._bus.lock:
            self._adopt(chosen)
            self._publish([DeviceSelected(one.id, one.name) for one in chosen])

    def _take_reading(self, device: Device, reading: Reading) -> None:
        with self._bus.lock:
            now, self._heard_at = self._bus.clock.monotonic(), time.monotonic()
            device.reading = reading
            if not (reading.empty or reading.lost):
                device.history.append((self._bus.unix_time(now), reading))
            self._publish(device.health.on_reading(reading, now))
        self._notices.clear("driver_silent", "nvml")
        key = f"readings:{device.identity.id}"
        if not reading.empty:
            self._notices.clear(key, "nvml")
        elif device.history:
            # A container can lose access to a card that is fine, so this is not a fault.
            self._notices.warn(key, f"{device.identity.id} no longer gives readings", "nvml")

    def _wait_for_xids(self, nvml: "Nvml", until: float) -> None:
        from inferpulse.devices.nvidia.nvml import DriverError

        while (left := until - time.monotonic()) > 0 and not self._stopped.is_set():
            pause = min(left, _LONGEST_WAIT_S)
            try:
                xid = nvml.wait_for_xid(max(pause, 0.001))
            except DriverError:  # with a lost card the wait fails at once, again and again
                xid = None
                self._stopped.wait(pause)
            with self._bus.lock:
                self._heard_at = time.monotonic()
                for device in self.devices:
                    if xid is not None and device.identity.id in xid.devices:
                        if xid.number in device.xids or len(device.xids) < MAX_XID_NUMBERS:
                            device.xids[xid.number] += 1
                        self._publish(device.health.on_xid(xid.number, self._bus.clock.monotonic()))

    def _publish(self, events: list[Payload]) -> None:
        for event in () if self._stopped.is_set() else events:
            self._bus.publish(event, "nvml")
