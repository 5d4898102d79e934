"""Turns what the devices and the server have seen of a fault into events and conditions."""

from collections.abc import Callable
from threading import RLock
from typing import Any

from inferpulse.common.host_memory import KILLED
from inferpulse.companion.devices.hardware import Hardware
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.restorable import Restorable
from inferpulse.schema.codes import Condition, Source
from inferpulse.schema.conditions import DEVICE_CONDITIONS
from inferpulse.schema.devices import Diagnosis
from inferpulse.schema.event import Event
from inferpulse.schema.facts import EngineDied
from inferpulse.schema.kinds.diagnostic import FatalNativeFailure
from inferpulse.schema.kinds.resource import OutOfMemoryCondition
from inferpulse.schema.messages import DeviceChanged, HostOutOfMemory, ToServer

MAX_NAMED_REQUESTS = 256


class Faults(Restorable):
    SAVED = ("_driver_faults", "conditions", "_dead_engines")

    def __init__(
        self,
        bus: Bus,
        lock: RLock,
        hardware: Hardware,
        in_flight: Callable[[], list[str]],
        tell_workers: Callable[[ToServer], None],
    ) -> None:
        # By device, as the workers were last told.
        self.conditions: dict[str, Condition | None] = {}
        # Since the last snapshot. A driver tells of some faults only once, and one that has hung
        # does not even tell a replacement which devices there are.
        self.have_changed = False
        self._bus = bus
        self._lock = lock
        self._hardware = hardware
        self._in_flight = in_flight
        self._tell_workers = tell_workers
        self._driver_faults: dict[str, Condition] = {}
        self._dead_engines: set[str] = set()
        bus.consume(DEVICE_CONDITIONS, self._on_device)
        bus.consume(["device_ready"], self._note_change)

    def save(self) -> list[Any]:
        self.have_changed = False
        return super().save()

    def tick(self, now: float) -> None:
        gpus = self._hardware.gpus
        with self._lock:
            watched = {device.identity.id for device in gpus.devices}
            for device in list(self._driver_faults):
                if device in watched:
                    self._judge(device)  # which devices are ours can be learnt late
                elif gpus.first_round.is_set():  # it is now watched under another name
                    del self._driver_faults[device]
                    self._tell(device, None)

    def process_killed(self) -> None:
        self.ran_out_of_memory(KILLED, "host")
        self._tell_workers(HostOutOfMemory())

    def engine_died(self, engine: str, fact: EngineDied) -> None:
        """Each worker of a shared engine reports it."""
        if engine in self._dead_engines:
            return
        self._dead_engines.add(engine)
        diagnosis = fact.diagnosis
        if fact.was_killed and self._hardware.host.count_new_kills():
            self.process_killed()
        elif diagnosis.cause == "out_of_memory" and not fact.was_killed:
            self.ran_out_of_memory(diagnosis, "engine", fact.at)
        died = FatalNativeFailure(diagnosis.cause, diagnosis.error_type)
        self._bus.publish(died, "engine", at=fact.at)

    def ran_out_of_memory(
        self, diagnosis: Diagnosis, source: Source, at: float | None = None
    ) -> None:
        reading = self._hardware.last_reading(diagnosis.pool)
        condition = OutOfMemoryCondition(
            device=reading.device,
            pool=diagnosis.pool,
            used_bytes=reading.used_bytes,
            total_bytes=reading.total_bytes,
            own_bytes=reading.own_bytes,
            neighbour_bytes=reading.neighbour_bytes,
            neighbour_pid=reading.neighbour_pid,
            requested_bytes=diagnosis.requested_bytes,
            error_type=diagnosis.error_type,
            requests=self._in_flight()[:MAX_NAMED_REQUESTS],
        )
        self._bus.publish(condition, source, at=at)

    def _note_change(self, _: object) -> None:
        self.have_changed = True

    def _on_device(self, event: Event) -> None:
        device, fault = event.data["device"] or "", DEVICE_CONDITIONS[event.kind]
        self._driver_faults.pop(device, None)
        if event.source != "nvml":  # the server has acted on an app's own event
            self.conditions.pop(device, None)
        elif fault is None:
            self._tell(device, None)
        else:
            self._driver_faults[device] = fault
            self._judge(device)

    def _judge(self, device: str) -> None:
        """A fault on a device that may not be ours must not refuse work."""
        is_ours = self._hardware.gpus.is_surely_in_use(device)
        self._tell(device, self._driver_faults[device] if is_ours else "device_degraded")

    def _tell(self, device: str, condition: Condition | None) -> None:
        if self.conditions.get(device, "") != condition:
            self.conditions[device], self.have_changed = condition, True
            self._tell_workers(DeviceChanged(device, condition))
