"""The node's GPUs and host memory, watched together."""

from collections.abc import Callable, Mapping
from threading import RLock
from typing import Any

from inferpulse.common.clock import PeriodicThread, Timer
from inferpulse.common.host_memory import HostMemory
from inferpulse.common.notices import Notices
from inferpulse.companion.devices import nvidia
from inferpulse.companion.devices.driver import Driver
from inferpulse.companion.devices.energy import EnergyPerToken
from inferpulse.companion.devices.monitor import GpuMonitor
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.restorable import Restorable
from inferpulse.schema.codes import MemoryPool
from inferpulse.schema.devices import FaultAction
from inferpulse.schema.facts import DevicesChosen
from inferpulse.schema.kinds.resource import Memory


class Hardware(Restorable):
    SAVED = ("_energy", "_cards", "energy_per_token")

    def __init__(
        self,
        bus: Bus,
        lock: RLock,
        notices: Notices,
        interval: float,
        xid_actions: Mapping[int, FaultAction],
    ) -> None:
        self.gpus = GpuMonitor(bus, lock, notices, interval, self._open_driver)
        self.host = HostMemory()
        self.energy_per_token: float | None = None
        self.chosen: DevicesChosen | None = None
        self._bus = bus
        self._lock = lock
        self._interval = interval
        self._xid_actions = xid_actions
        self._cards = 0
        self._energy = EnergyPerToken()
        self._on_oom_kill: Callable[[], None] = lambda: None
        self._host_timer: Timer | None = None

    def start(self, chosen: DevicesChosen, on_oom_kill: Callable[[], None]) -> None:
        """The first worker's choice holds for the node."""
        with self._lock:
            if self.chosen is None:
                self.chosen, self._on_oom_kill = chosen, on_oom_kill
                self.gpus.start(chosen.devices)
                # On a thread of its own, since a hung driver stops the GPUs', and in real time.
                self._host_timer = PeriodicThread(self._interval, self.read_host, at_once=True)

    def stop(self) -> None:
        if self._host_timer is not None:
            self._host_timer.cancel()
            self._host_timer = None
        self.gpus.stop()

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

    def _open_driver(self) -> Driver:
        return nvidia.open_driver(self._xid_actions, self.chosen.top_pid if self.chosen else None)

    def read_host(self) -> None:
        try:
            if self.host.count_new_kills():
                self._on_oom_kill()
            if (crossing := self.host.read_pressure()) is not None:
                self._bus.publish(crossing, "host")
        except Exception as error:
            self._bus.errors.note("host_memory", error)
