"""Reads the GPUs on a daemon thread, and keeps what others may look at without waiting."""

import itertools
import threading
import time
from collections.abc import Callable

from inferpulse.devices.device import Device, SharedDevice
from inferpulse.devices.driver import ChosenDevices, DeviceSelection, Driver, DriverError
from inferpulse.devices.reading import Identity, Reading
from inferpulse.events.bus import Bus
from inferpulse.events.kinds.resource import DeviceSelected, Memory
from inferpulse.events.notices import Notices
from inferpulse.events.payload import Payload

DRIVER_TIMEOUT_S = 5.0
_LONGEST_WAIT_S = 0.5


class GpuMonitor:
    def __init__(
        self,
        bus: Bus,
        lock: threading.RLock,
        notices: Notices,
        interval: float,
        open_driver: Callable[[], Driver],
    ) -> None:
        self.devices: list[Device] = []
        # Whether the node is known to use every one of them.
        self.certain = True
        self.first_round = threading.Event()
        self.thread: threading.Thread | None = None
        self._bus = bus
        self._notices = notices
        self._interval = interval
        self._open_driver = open_driver
        self._lock = lock
        self._stopped = threading.Event()
        # Real time, whatever the node's clock: it is the driver that is being timed.
        self._driver_replied_at: float | None = None

    def start(self, selection: DeviceSelection) -> None:
        if selection.entries == () or self.thread is not None:
            self.first_round.set()
            return
        for device in self.devices:  # mirrored, from a worker that has gone
            device.forget_state()
        self._driver_replied_at = time.monotonic()
        self.thread = threading.Thread(
            target=self._run, args=[selection], name="inferpulse-gpu", daemon=True
        )
        self.thread.start()

    def stop(self) -> None:
        """Does not wait: the thread may be stuck in the driver."""
        self._stopped.set()

    def tick(self, now: float) -> None:
        """From another thread, which is the only place that can notice a hung driver."""
        heartbeat_at = self._driver_replied_at
        if heartbeat_at is None or time.monotonic() - heartbeat_at < DRIVER_TIMEOUT_S:
            return
        self._notices.warn("driver_silent", "the NVIDIA driver is not answering", "nvml")
        with self._lock:
            for device in self.devices if self._driver_replied_at == heartbeat_at else ():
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
        with self._lock:
            return [device.share() for device in self.devices]

    def mirror(self, shared: list[SharedDevice]) -> None:
        """Show another worker's readings, in place of reading the devices here."""
        with self._lock:
            if shared:
                self._set_devices([one.identity for one in shared])
            for device, one in itertools.zip_longest(self.devices, shared):
                if one is None:  # no worker reads it just now
                    device.forget_state()
                else:
                    device.copy_from(one)

    def _set_devices(self, identities: list[Identity]) -> None:
        """A device that is known already keeps its history and its count of Xids."""
        known = {device.identity: device for device in self.devices}
        self.devices = [known.get(one) or Device(one) for one in identities]

    def _run(self, selection: DeviceSelection) -> None:
        try:
            try:
                driver = self._open_driver()
            except DriverError as error:
                if not error.no_driver:  # having no driver is normal for a CPU node
                    self._notices.warn("nvml", f"GPUs cannot be monitored: {error}", "nvml")
                return
            try:
                self._watch(driver, selection)
            finally:
                self._driver_replied_at = None
                driver.close()
        except Exception as error:
            self._bus.errors.note("gpu_monitor", error)
        finally:
            self._driver_replied_at = None
            self._notices.clear("driver_silent", "nvml")
            self.first_round.set()

    def _watch(self, driver: Driver, selection: DeviceSelection) -> None:
        self._use(driver.choose_devices(selection))
        identities = [device.identity for device in self.devices]
        if identities and not driver.watch_faults(identities):
            message = "Xid events are not available, so faults are found by polling alone"
            self._notices.fallback("xid_events", message, "nvml")
        while self.devices and not self._stopped.is_set():
            for device in self.devices:
                was_broken = device.health.status in ("lost", "needs_reset")
                self._take_reading(device, driver.read(device.identity))
                if was_broken and device.health.status not in ("lost", "needs_reset"):
                    driver.watch_faults(identities)  # a reset forgets the registration
            self.first_round.set()
            self._wait_for_faults(driver, time.monotonic() + self._interval)

    def _use(self, chosen: ChosenDevices) -> None:
        if chosen.bad_entry is not None:
            message = f"no single GPU matches {chosen.bad_entry[:80]!r}: the device list ends there"
            self._notices.warn("device_list", message, "nvml")
        self.certain = chosen.certain
        if chosen.devices and not self.certain:
            message = (
                "it is not certain which GPUs are in use, so their faults only degrade: set devices"
            )
            self._notices.warn("device_choice", message, "nvml")
        with self._lock:
            self._set_devices(chosen.devices)
            self._publish([DeviceSelected(one.id, one.name) for one in chosen.devices])

    def _take_reading(self, device: Device, reading: Reading) -> None:
        with self._lock:
            now, self._driver_replied_at = self._bus.clock.monotonic(), time.monotonic()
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

    def _wait_for_faults(self, driver: Driver, until: float) -> None:
        while (left := until - time.monotonic()) > 0 and not self._stopped.is_set():
            pause = min(left, _LONGEST_WAIT_S)
            try:
                fault = driver.wait_for_fault(max(pause, 0.001))
            except DriverError:  # with a lost card the wait fails at once, again and again
                fault = None
                self._stopped.wait(pause)
            with self._lock:
                now, self._driver_replied_at = self._bus.clock.monotonic(), time.monotonic()
                for device in self.devices:
                    if fault is not None and device.identity.id in fault.devices:
                        device.count_fault(fault.number)
                        self._publish(device.health.on_fault(fault.number, fault.action, now))

    def _publish(self, events: list[Payload]) -> None:
        for event in () if self._stopped.is_set() else events:
            self._bus.publish(event, "nvml")
