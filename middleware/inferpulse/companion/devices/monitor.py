"""Reads the GPUs on a daemon thread, and keeps what others may look at without waiting."""

import threading
import time
from collections.abc import Callable
from contextlib import closing

from inferpulse.common.notices import Notices
from inferpulse.companion.devices.device import Device
from inferpulse.companion.devices.driver import ChosenDevices, Driver, DriverError
from inferpulse.companion.devices.health import memory_event
from inferpulse.companion.devices.reading import Identity, Reading
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.restorable import Restorable
from inferpulse.schema.devices import DeviceSelection
from inferpulse.schema.kinds.resource import DeviceSelected, Memory
from inferpulse.schema.payload import Payload

DRIVER_TIMEOUT_S = 5.0
_LONGEST_WAIT_S = 0.5
# However long the interval, a driver that has just failed is asked again this soon.
_RECHECK_S = 1.0
_LONGEST_RETRY_S = 60.0


class GpuMonitor(Restorable):
    SAVED = ("devices", "certain")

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
        self._were_named = True
        self._open_driver = open_driver
        self._lock = lock
        self._stopped = threading.Event()
        # Real time, whatever the node's clock: it is the driver that is being timed.
        self._driver_replied_at: float | None = None

    def start(self, selection: DeviceSelection) -> None:
        if selection.entries == () or self.thread is not None:
            self.first_round.set()
            return
        self._were_named = selection.entries is not None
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
        self._forget_readings(heartbeat_at)

    def in_use(self) -> list[Device]:
        """Where nobody named any, all are watched, and the node's memory shows which it uses."""
        devices = self.devices
        return [one for one in devices if self._were_named or one.was_used] or devices

    def is_surely_in_use(self, device_id: str) -> bool:
        return self.certain and any(one.identity.id == device_id for one in self.in_use())

    def fullest(self) -> Memory:
        """The current memory reading of the device with the least free."""
        readings = [
            (reading.memory_free_bytes, device.identity.id, reading)
            for device in self.in_use()
            if (reading := device.reading).memory_free_bytes is not None
        ]
        if not readings:
            return Memory(pool="device")
        _, device_id, reading = min(readings, key=lambda entry: entry[:2])
        return memory_event(Memory, device_id, reading)

    def _forget_readings(self, heartbeat_at: float | None) -> None:
        """Unless the driver has replied since then."""
        with self._lock:
            for device in self.devices if self._driver_replied_at == heartbeat_at else ():
                device.reading = Reading()
                self._publish(device.health.on_silence(self._bus.clock.monotonic()))

    def _set_devices(self, identities: list[Identity]) -> None:
        """A device that is known already keeps its history and its count of Xids. A card that has
        been lost since then gives no UUID, so it is recognised by its index."""
        known = {device.identity.id: device for device in self.devices}
        cards = (device for device in self.devices if device.identity.parent is None)
        known |= {f"index:{card.identity.index}": card for card in cards}
        self.devices = [known.get(one.id) or Device(one) for one in identities]

    def _run(self, selection: DeviceSelection) -> None:
        pause = min(self._interval, _RECHECK_S)
        try:
            while not self._try_watching(selection):
                self._driver_replied_at = None
                self._notices.clear("driver_silent", "nvml")
                self.first_round.set()
                if self._stopped.wait(pause):
                    break
                pause = min(2 * pause, _LONGEST_RETRY_S)
                self._driver_replied_at = time.monotonic()
        finally:
            self._driver_replied_at = None
            self._notices.clear("driver_silent", "nvml")
            self.first_round.set()

    def _try_watching(self, selection: DeviceSelection) -> bool:
        """Returns `False` if it is worth trying again."""
        try:
            with closing(self._open_driver()) as driver:
                self._watch(driver, selection)
        except DriverError as error:
            if not error.no_driver:  # having no driver is normal for a CPU node
                self._notices.warn("nvml", f"GPUs cannot be monitored: {error}", "nvml")
            return error.no_driver
        except Exception as error:
            self._bus.errors.note("gpu_monitor", error)
            self._forget_readings(self._driver_replied_at)
            return False
        return True

    def _watch(self, driver: Driver, selection: DeviceSelection) -> None:
        self._use(driver.choose_devices(selection))
        self._notices.clear("nvml", "nvml")
        identities = [device.identity for device in self.devices]
        if identities and not driver.watch_faults(identities):
            message = "Xid events are not available, so faults are found by polling alone"
            self._notices.fallback("xid_events", message, "nvml")
        while self.devices and not self._stopped.is_set():
            pause = self._interval
            for device in self.devices:
                was_away = _is_away(device) and self.first_round.is_set()
                self._take_reading(device, driver.read(device.identity))
                if was_away and not _is_away(device):
                    driver.watch_faults(identities)  # a reset forgets the registration
                if device.reading.empty and device.health.status == "ok":
                    pause = min(pause, _RECHECK_S)
            self.first_round.set()
            self._wait_for_faults(driver, time.monotonic() + pause)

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
            identities = [device.identity for device in self.devices]
            self._publish([DeviceSelected(one.id, one.name) for one in identities])

    def _take_reading(self, device: Device, reading: Reading) -> None:
        with self._lock:
            now, self._driver_replied_at = self._bus.clock.monotonic(), time.monotonic()
            device.take(reading, self._bus.unix_time(now))
            self._publish(device.health.on_reading(reading, now))
        self._notices.clear("driver_silent", "nvml")
        if reading.memory_source == "host":
            message = "a GPU shares the host's memory, so its memory figures are the host's"
            self._notices.fallback("unified_memory", message, "nvml")
        key = f"readings:{device.identity.id}"
        if not reading.empty:
            self._notices.clear(key, "nvml")
        elif device.history:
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


def _is_away(device: Device) -> bool:
    return device.reading.empty or device.health.status in ("lost", "needs_reset")
