"""The node's GPUs and host memory, watched together."""

from collections.abc import Callable, Mapping
from functools import partial
from threading import RLock
from typing import Any

from inferpulse.devices import nvidia
from inferpulse.devices.device import SharedDevice
from inferpulse.devices.driver import DeviceSelection, FaultAction
from inferpulse.devices.energy import EnergyPerToken
from inferpulse.devices.host import HostMemory
from inferpulse.devices.monitor import GpuMonitor
from inferpulse.devices.nvidia.selection import visible_devices
from inferpulse.events.bus import Bus
from inferpulse.events.clock import PeriodicThread, Timer
from inferpulse.events.codes import MemoryPool
from inferpulse.events.kinds.resource import Memory
from inferpulse.events.notices import Notices


class Hardware:
    def __init__(
        self,
        bus: Bus,
        lock: RLock,
        notices: Notices,
        interval: float,
        configured_devices: tuple[str, ...] | None,
        xid_actions: Mapping[int, FaultAction],
    ) -> None:
        open_driver = partial(nvidia.open_driver, xid_actions)
        self._new_monitor = partial(GpuMonitor, bus, lock, notices, interval, open_driver)
        self.gpus = self._new_monitor()
        self.host = HostMemory()
        self.energy_per_token: float | None = None
        # Whether this worker reads the GPUs and announces changes, for the whole node.
        self.reporting = True
        self._bus = bus
        self._lock = lock
        self._interval = interval
        self._configured_devices = configured_devices
        self._selection = DeviceSelection()
        self._cards = 0
        self._energy = EnergyPerToken()
        self._on_oom_kill: Callable[[], None] = lambda: None
        self._host_timer: Timer | None = None

    def start(self, in_use: DeviceSelection | None, on_oom_kill: Callable[[], None]) -> None:
        """After the engine has warmed up: the first reading is the baseline for free memory.
        `in_use` is what the engine says that it uses, if it does."""
        if self._configured_devices is not None:
            in_use = DeviceSelection(self._configured_devices, runtime_order=False)
        with self._lock:
            self._selection = in_use or DeviceSelection(visible_devices())
            self._on_oom_kill = on_oom_kill
            if self.reporting:
                self.gpus.start(self._selection)
            # On a thread of its own, since a hung driver stops the GPUs', and in real time.
            self._host_timer = PeriodicThread(self._interval, self._read_host, at_once=True)

    def stop(self) -> None:
        if self._host_timer is not None:
            self._host_timer.cancel()
            self._host_timer = None
        self.gpus.stop()

    def set_reporting(self, reporting: bool) -> list[str]:
        """Returns the ids of the devices that this worker no longer reads."""
        with self._lock:
            if reporting == self.reporting:
                return []
            self.reporting = reporting
            if reporting:
                if self._host_timer is not None:
                    self.gpus.start(self._selection)
                return []
            stopped, self.gpus = self.gpus, self._new_monitor()
            stopped.stop()
            return [device.identity.id for device in stopped.devices]

    def mirror(self, devices: list[SharedDevice], energy_per_token: float | None) -> None:
        with self._lock:
            if not self.reporting:
                self.gpus.mirror(devices)
                self.energy_per_token = energy_per_token

    def tick(self, now: float) -> None:
        self.gpus.tick(now)

    def last_reading(self, pool: MemoryPool | None) -> Memory:
        return self.host.last if pool == "host" else self.gpus.fullest()

    def note_output(self, tokens: int, uncounted_requests: int) -> None:
        joules = [device.reading.energy_joules for device in self.gpus.in_use()]
        known = [value for value in joules if value is not None]
        total = sum(known) if joules and len(known) == len(joules) else None
        if len(joules) != self._cards:  # sums over different cards cannot be compared
            self._cards, self._energy = len(joules), EnergyPerToken()
        self._energy.add(self._bus.clock.monotonic(), total, tokens, uncounted_requests)
        self.energy_per_token = self._energy.joules

    def history(self) -> dict[str, list[dict[str, Any]]]:
        with self._lock:
            return {device.identity.id: device.describe_history() for device in self.gpus.devices}

    def _read_host(self) -> None:
        try:
            if self.host.count_new_kills() and self.reporting:
                self._on_oom_kill()
            if (crossing := self.host.read_pressure()) is not None and self.reporting:
                self._bus.publish(crossing, "host")
        except Exception as error:
            self._bus.errors.note("host_memory", error)
