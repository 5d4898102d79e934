"""NVIDIA's driver, through NVML: finding the devices, and hearing of their faults."""

import ctypes
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml

from inferpulse.common.process_tree import Processes
from inferpulse.companion.devices.driver import ChosenDevices, Driver, DriverError, DriverFault
from inferpulse.companion.devices.holders import MemoryHolders
from inferpulse.companion.devices.nvidia.calls import (
    LOST,
    NO_PERMISSION,
    RESET_REQUIRED,
    TIMEOUT,
    Calls,
)
from inferpulse.companion.devices.nvidia.selection import choose_devices
from inferpulse.companion.devices.nvidia.sensors import Sensors
from inferpulse.companion.devices.nvidia.xids import action_for
from inferpulse.companion.devices.reading import Identity, Reading
from inferpulse.schema.devices import DeviceSelection, FaultAction

MAX_CARDS = 64
MAX_INSTANCES = 64
# A process maps this once it has a context.
_CONTEXT_FILE = "/dev/nvidia-uvm"
_NO_DRIVER = (9, 12)
_XID_EVENT = 0x8
_WHOLE_CARD = 0xFFFFFFFF


class _Handles(NamedTuple):
    own: Any
    # Health and events belong to the card, also for a MIG instance.
    card: Any


class Nvml(Driver):
    """One init, paired with one shutdown: vLLM's own binding shares the library's count."""

    def __init__(self, xid_actions: Mapping[int, FaultAction], top_pid: int | None = None) -> None:
        self._xid_actions = xid_actions
        self._calls = Calls()
        self._holders = MemoryHolders(Processes(top=top_pid), _CONTEXT_FILE)
        self._handles: dict[str, _Handles] = {}
        self._sensors: dict[str, Sensors] = {}
        self._watched: list[Identity] = []
        self._events: Any = None
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise _driver_error(error) from None

    def close(self) -> None:
        for sensors in self._sensors.values():
            sensors.close()
        if self._events is not None:
            self._calls.get("nvmlEventSetFree", self._events)
        self._calls.get("nvmlShutdown")

    def driver_version(self) -> str | None:
        return self._calls.text("nvmlSystemGetDriverVersion")

    def choose_devices(self, selection: DeviceSelection) -> ChosenDevices:
        # The list is made once, so a single odd answer must not decide it.
        found = max(self._find_devices(), self._find_devices(), key=_count_with_uuid)
        chosen = choose_devices(selection, found)
        if chosen.bad_entry and not chosen.devices and _count_with_uuid(found) < len(found):
            raise DriverError("a card does not give its UUID")
        return chosen

    def read(self, device: Identity) -> Reading:
        if device.id not in self._handles:
            calls = self._calls
            calls.begin()
            if not (card := calls.get("nvmlDeviceGetHandleByIndex", device.index)):
                lost = LOST in calls.errors
                return Reading(lost=lost, reset_required=RESET_REQUIRED in calls.errors)
            self._handles[device.id] = _Handles(card, card)
        if device.id not in self._sensors:
            self._sensors[device.id] = Sensors(device, *self._handles[device.id], self._holders)
        return self._sensors[device.id].read()

    def watch_faults(self, devices: list[Identity]) -> bool:
        self._watched = [device for device in devices if device.id in self._handles]
        self._events = self._events or self._calls.get("nvmlEventSetCreate")
        registered = [self._register(self._handles[device.id].card) for device in self._watched]
        return all(registered)

    def wait_for_fault(self, timeout: float) -> DriverFault | None:
        if self._events is None:
            raise DriverError("NVML has no event set")
        try:
            event = pynvml.nvmlEventSetWait_v2(self._events, int(timeout * 1000))
        except pynvml.NVMLError as error:
            if error.value == TIMEOUT:
                return None
            raise _driver_error(error) from None
        # By address: handles do not compare equal, and a lost card will not give its UUID.
        affected = [
            device.id
            for device in self._watched
            if _address(self._handles[device.id].card) == _address(event.device)
            and (
                device.instance is None or event.gpuInstanceId in (_WHOLE_CARD, device.instance[0])
            )
        ]
        if event.eventType != _XID_EVENT:
            return None
        xid = int(event.eventData)
        return DriverFault(affected, xid, action_for(xid, self._xid_actions))

    def _find_devices(self) -> list[Identity]:
        """Every card, and every MIG instance on one."""
        calls = self._calls
        found: list[Identity] = []
        if (count := calls.within("count", calls.get("nvmlDeviceGetCount"), 0, MAX_CARDS)) is None:
            raise DriverError("NVML does not say how many there are")
        for index in range(count):
            calls.begin()
            card = calls.get("nvmlDeviceGetHandleByIndex", index)
            if not card and NO_PERMISSION in calls.errors:  # another container's
                continue
            uuid = calls.text("nvmlDeviceGetUUID", card) if card else None
            if uuid is None or any(uuid == other.id for other in found):
                uuid = f"index:{index}"
            name = calls.text("nvmlDeviceGetName", card) if card else None
            found.append(Identity(uuid, index, name))
            if card:
                self._handles[uuid] = _Handles(card, card)
                found += self._find_instances(card, uuid, index)
        return found

    def _find_instances(self, card: Any, uuid: str, index: int) -> list[Identity]:
        calls, instances = self._calls, []
        mode = calls.get("nvmlDeviceGetMigMode", card)
        slots = calls.get("nvmlDeviceGetMaxMigDeviceCount", card) if mode and mode[0] else 0
        for slot in range(min(slots or 0, MAX_INSTANCES)):
            if handle := calls.get("nvmlDeviceGetMigDeviceHandleByIndex", card, slot):
                own_uuid = calls.text("nvmlDeviceGetUUID", handle) or f"index:{index}:{slot}"
                self._handles[own_uuid] = _Handles(handle, card)
                ids = (
                    calls.get("nvmlDeviceGetGpuInstanceId", handle),
                    calls.get("nvmlDeviceGetComputeInstanceId", handle),
                )
                name = calls.text("nvmlDeviceGetName", handle)
                instances.append(
                    Identity(own_uuid, index, name, uuid, None if None in ids else ids)
                )
        return instances

    def _register(self, card: Any) -> bool:
        supported = self._calls.get("nvmlDeviceGetSupportedEventTypes", card) or 0
        if self._events is not None and supported & _XID_EVENT:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlDeviceRegisterEvents(card, _XID_EVENT, self._events)
                return True
        return False


def _count_with_uuid(devices: list[Identity]) -> int:
    return sum(not device.id.startswith("index:") for device in devices)


def _driver_error(error: Any) -> DriverError:
    return DriverError(f"NVML error {error.value}", no_driver=error.value in _NO_DRIVER)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
