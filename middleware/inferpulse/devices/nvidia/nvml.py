"""NVIDIA's driver, through NVML."""

import ctypes
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml

from inferpulse.devices.driver import (
    ChosenDevices,
    DeviceSelection,
    Driver,
    DriverError,
    DriverFault,
    FaultAction,
)
from inferpulse.devices.nvidia.selection import choose_devices
from inferpulse.devices.nvidia.xids import action_for
from inferpulse.devices.reading import Identity, Reading

# Codes, since `str(error)` calls into the driver.
_NO_DRIVER = (9, 12)
_TIMEOUT, _LOST, _RESET_REQUIRED = 10, 15, 16
_RECOVERY_ACTION_FIELD = 230
_XID_EVENT = 0x8
_WHOLE_CARD = 0xFFFFFFFF
# GPU reset, node reboot, drain and reset, bus reset, system reboot.
_RESET_ACTIONS = (1, 2, 4, 6, 7)
# Clock event reasons, by bit.
_CLOCK_REASONS = {
    0x1: "idle",
    0x2: "application_clocks",
    0x4: "software_power_cap",
    0x8: "hardware_slowdown",
    0x10: "sync_boost",
    0x20: "software_thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
    0x100: "display",
    0x200: "board_limit",
    0x400: "reliability",
}


class _Handles(NamedTuple):
    own: Any
    # Health and events belong to the card, also for a MIG instance.
    card: Any


class Nvml(Driver):
    """One init, paired with one shutdown: vLLM's own binding shares the library's count."""

    def __init__(self, xid_actions: Mapping[int, FaultAction]) -> None:
        self._xid_actions = xid_actions
        self._handles: dict[str, _Handles] = {}
        self._watched: list[Identity] = []
        self._events: Any = None
        self._errors: set[int] = set()
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise _driver_error(error) from None

    def close(self) -> None:
        if self._events is not None:
            self._try(pynvml.nvmlEventSetFree, self._events)
        self._try(pynvml.nvmlShutdown)

    def driver_version(self) -> str | None:
        version: str | None = self._try(pynvml.nvmlSystemGetDriverVersion)
        return version

    def choose_devices(self, selection: DeviceSelection) -> ChosenDevices:
        return choose_devices(selection, self.find_devices())

    def find_devices(self) -> list[Identity]:
        """Every card, and every MIG instance on one."""
        found = []
        for index in range(self._try(pynvml.nvmlDeviceGetCount) or 0):
            self._errors.clear()
            card = self._try(pynvml.nvmlDeviceGetHandleByIndex, index)
            uuid = card and self._try(pynvml.nvmlDeviceGetUUID, card)
            if uuid:
                self._handles[uuid] = _Handles(card, card)
                found.append(Identity(uuid, index, self._try(pynvml.nvmlDeviceGetName, card)))
                found += self._find_instances(card, uuid, index)
            elif self._errors & {_LOST, _RESET_REQUIRED}:
                found.append(Identity(f"index:{index}", index))
        return found

    def read(self, device: Identity) -> Reading:
        self._errors.clear()
        if device.id not in self._handles and (card := self._find_card(device.index)):
            self._handles[device.id] = _Handles(card, card)
        values = self._read_values(device) if device.id in self._handles else {}
        if _LOST in self._errors:
            return Reading(lost=True)
        return Reading(**values, reset_required=_RESET_REQUIRED in self._errors)

    def watch_faults(self, devices: list[Identity]) -> bool:
        self._watched = [device for device in devices if device.id in self._handles]
        self._events = self._events or self._try(pynvml.nvmlEventSetCreate)
        registered = [self._register(self._handles[device.id].card) for device in self._watched]
        return all(registered)

    def wait_for_fault(self, timeout: float) -> DriverFault | None:
        if self._events is None:
            raise DriverError("NVML has no event set")
        try:
            event = pynvml.nvmlEventSetWait_v2(self._events, int(timeout * 1000))
        except pynvml.NVMLError as error:
            if error.value == _TIMEOUT:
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

    def _find_card(self, index: int) -> Any:
        return self._try(pynvml.nvmlDeviceGetHandleByIndex, index)

    def _find_instances(self, card: Any, uuid: str, index: int) -> list[Identity]:
        mode = self._try(pynvml.nvmlDeviceGetMigMode, card)
        slots = self._try(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) if mode and mode[0] else 0
        instances = []
        for slot in range(slots or 0):
            handle = self._try(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot)
            if handle and (own_uuid := self._try(pynvml.nvmlDeviceGetUUID, handle)):
                self._handles[own_uuid] = _Handles(handle, card)
                ids = (
                    self._try(pynvml.nvmlDeviceGetGpuInstanceId, handle),
                    self._try(pynvml.nvmlDeviceGetComputeInstanceId, handle),
                )
                name = self._try(pynvml.nvmlDeviceGetName, handle)
                instances.append(Identity(own_uuid, index, name, uuid, ids))
        return instances

    def _register(self, card: Any) -> bool:
        supported = self._try(pynvml.nvmlDeviceGetSupportedEventTypes, card) or 0
        if self._events is not None and supported & _XID_EVENT:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlDeviceRegisterEvents(card, _XID_EVENT, self._events)
                return True
        return False

    def _read_values(self, device: Identity) -> dict[str, Any]:
        (own, card), get = self._handles[device.id], self._try
        memory = get(pynvml.nvmlDeviceGetMemoryInfo, own, pynvml.nvmlMemory_v2)
        memory = memory or get(pynvml.nvmlDeviceGetMemoryInfo, own)
        if _LOST in self._errors:
            return {}
        # A MIG instance shares its card's power with other instances, so the card's is not its own.
        whole = device.parent is None
        utilization = get(pynvml.nvmlDeviceGetUtilizationRates, own)
        temperature = get(pynvml.nvmlDeviceGetTemperatureV, card, pynvml.NVML_TEMPERATURE_GPU)
        if temperature is None:
            temperature = get(pynvml.nvmlDeviceGetTemperature, card, pynvml.NVML_TEMPERATURE_GPU)
        bits = get(pynvml.nvmlDeviceGetCurrentClocksEventReasons, card)
        if bits is None:
            bits = get(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, card)
        remaps = get(pynvml.nvmlDeviceGetRemappedRows, card)
        recovery_action = self._read_recovery_action(card)
        ecc = pynvml.nvmlDeviceGetTotalEccErrors
        return {
            "memory_used_bytes": memory and memory.used,
            "memory_free_bytes": memory and memory.free,
            "memory_total_bytes": memory and memory.total,
            "utilization_ratio": utilization and utilization.gpu / 100,
            "power_watts": self._milli(pynvml.nvmlDeviceGetPowerUsage, card) if whole else None,
            "power_limit_watts": self._milli(pynvml.nvmlDeviceGetEnforcedPowerLimit, card),
            "energy_joules": (
                self._milli(pynvml.nvmlDeviceGetTotalEnergyConsumption, card) if whole else None
            ),
            "temperature_celsius": temperature,
            "clock_reasons": (
                None
                if bits is None
                else [name for bit, name in _CLOCK_REASONS.items() if bits & bit]
            ),
            "ecc_corrected": get(
                ecc, card, pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC
            ),
            "ecc_uncorrected": get(
                ecc, card, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
            ),
            "rows_remapped": remaps and remaps[0] + remaps[1],
            "remap_pending": remaps and bool(remaps[2]),
            "remap_failed": remaps and bool(remaps[3]),
            "recovery_action": recovery_action,
            "recovery_is_reset": recovery_action in _RESET_ACTIONS,
        }

    def _read_recovery_action(self, card: Any) -> int | None:
        fields = self._try(pynvml.nvmlDeviceGetFieldValues, card, [_RECOVERY_ACTION_FIELD])
        # A field that failed raises nothing and reads as 0, which would look healthy.
        return int(fields[0].value.uiVal) if fields and fields[0].nvmlReturn == 0 else None

    def _milli(self, call: Callable[..., int], card: Any) -> float | None:
        value = self._try(call, card)
        return None if value is None else value / 1000

    def _try(self, call: Callable[..., Any], *args: Any) -> Any:
        try:
            return call(*args)
        except pynvml.NVMLError as error:
            self._errors.add(error.value)
            return None


def _driver_error(error: Any) -> DriverError:
    return DriverError(f"NVML error {error.value}", no_driver=error.value in _NO_DRIVER)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
