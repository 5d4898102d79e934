"""The node's GPUs and host memory, watched together."""

import os
from collections.abc import Callable
from typing import Any

from inferpulse.config import Config
from inferpulse.devices.energy import EnergyPerToken
from inferpulse.devices.host import HostMemory
from inferpulse.devices.monitor import GpuMonitor, SharedDevice, reading_json
from inferpulse.devices.nvidia.selection import DeviceSelection, parse_visible
from inferpulse.events.bus import Bus
from inferpulse.events.clock import PeriodicThread, Timer
from inferpulse.events.codes import MemoryPool
from inferpulse.events.kinds.resource import Memory
from inferpulse.events.notices import Notices


class Hardware:
    def __init__(self, config: Config, bus: Bus, notices: Notices) -> None:
        self.gpus = GpuMonitor(bus, notices, config.gpu_interval, config.xid_actions)
        self.host = HostMemory()
        self.energy_per_token: float | None = None
        # Whether this worker reads the GPUs and announces changes, for the whole node.
        self.reporting = True
        # What the engine says that it uses, if it does.
        self.assigned: DeviceSelection | None = None
        self._config = config
        self._bus = bus
        self._notices = notices
        self._energy = EnergyPerToken()
        self._on_oom_kill: Callable[[], None] = lambda: None
        self._host_timer: Timer | None = None

    def start(self, on_oom_kill: Callable[[], None]) -> None:
        """After the engine has warmed up: the first reading is the baseline for free memory."""
        if self.reporting:
            self.gpus.start(self._wanted())
        self._on_oom_kill = on_oom_kill
        # On a thread of its own, since a sick driver can stop the GPUs', and in real time.
        self._host_timer = PeriodicThread(self._config.gpu_interval, self._read_host, at_once=True)

    def stop(self) -> None:
        if self._host_timer is not None:
            self._host_timer.cancel()
            self._host_timer = None
        self.gpus.stop()

    def set_reporting(self, reporting: bool) -> None:
        """The caller holds the bus's lock."""
        self.reporting = reporting
        if not reporting:
            self.gpus.stop()
            config = self._config
            self.gpus = GpuMonitor(
                self._bus, self._notices, config.gpu_interval, config.xid_actions
            )
        elif self._host_timer is not None:
            self.gpus.start(self._wanted())

    def mirror(self, devices: list[SharedDevice], energy_per_token: float | None) -> None:
        with self._bus.lock:
            if not self.reporting:
                self.gpus.mirror(devices)
                self.energy_per_token = energy_per_token

    def tick(self, now: float) -> None:
        self.gpus.tick(now)

    def last_reading(self, pool: MemoryPool | None) -> Memory:
        return self.host.last if pool == "host" else self.gpus.fullest()

    def note_output(self, tokens: int, uncounted_requests: int) -> None:
        joules = [device.reading.energy_joules for device in self.gpus.devices]
        known = [value for value in joules if value is not None]
        total = sum(known) if joules and len(known) == len(joules) else None
        self._energy.add(self._bus.clock.monotonic(), total, tokens, uncounted_requests)
        self.energy_per_token = self._energy.joules

    def history(self) -> dict[str, list[dict[str, Any]]]:
        return {
            device.identity.id: [
                {"time": at, **reading_json(reading)} for at, reading in device.history
            ]
            for device in self.gpus.devices
        }

    def _wanted(self) -> DeviceSelection:
        if self._config.devices is not None:
            return DeviceSelection(self._config.devices, cuda_order=False)
        return self.assigned or DeviceSelection(
            parse_visible(os.environ.get("CUDA_VISIBLE_DEVICES"))
        )

    def _read_host(self) -> None:
        try:
            if self.host.count_new_kills() and self.reporting:
                self._on_oom_kill()
            if (crossing := self.host.read_pressure()) is not None and self.reporting:
                self._bus.publish(crossing, "host")
        except Exception as error:
            self._bus.errors.note("host_memory", error)
