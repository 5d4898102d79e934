"""One reading of one card or MIG instance, with every value checked."""

import re
from typing import Any

import pynvml

from inferpulse.common.host_memory import machine_memory
from inferpulse.companion.devices.holders import MemoryHolders
from inferpulse.companion.devices.nvidia.calls import (
    LOST,
    NOT_SUPPORTED,
    RESET_REQUIRED,
    Calls,
)
from inferpulse.companion.devices.nvidia.energy_counter import MAX_WATTS, EnergyCounter
from inferpulse.companion.devices.nvidia.gpm import Gpm
from inferpulse.companion.devices.reading import Identity, Reading

_RECOVERY_ACTION_FIELD = 230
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
# Some of their drivers give a memory figure, which is not what a program can allocate.
_UNIFIED_MODELS = re.compile(r"\bGB10\b")
_MAX_MEMORY_BYTES = 2**46
_MAX_ECC_ERRORS = 2**31 - 17  # NVIDIA's markers for "no value" begin here
_MAX_REMAPPED_ROWS = 2**15


class Sensors:
    def __init__(self, device: Identity, own: Any, card: Any, holders: MemoryHolders) -> None:
        """Health belongs to the card, also for a MIG instance."""
        self._device = device
        self._own = own
        self._card = card
        self._holders = holders
        self._calls = calls = Calls()
        self._has_own_memory = False
        # A MIG instance shares its card's power with other instances, so the card's is not its own.
        self._whole = device.parent is None
        self._energy = EnergyCounter(calls, card) if self._whole else None
        can_sample = self._whole or device.instance is not None
        instance_id = device.instance[0] if device.instance else None
        self._gpm = Gpm(calls, card, instance_id) if can_sample else None

    def close(self) -> None:
        if self._gpm is not None:
            self._gpm.close()

    def read(self) -> Reading:
        calls = self._calls
        calls.begin()
        memory = self._read_memory()
        self._has_own_memory |= bool(memory)
        no_figure = not self._has_own_memory and NOT_SUPPORTED in calls.errors
        values = {} if LOST in calls.errors else memory | self._read_load() | self._read_health()
        if any(value is not None for value in values.values()):
            if self._whole and (no_figure or _UNIFIED_MODELS.search(self._device.name or "")):
                values |= _host_memory()
            values |= self._read_holders(values) | (self._gpm.read() if self._gpm else {})
            values["energy_joules"] = self._energy.read() if self._energy else None
        else:  # what is kept between readings must not pass for an answer
            for kept in (self._energy, self._gpm):
                if kept is not None:
                    kept.forget()
        if LOST in calls.errors:
            return Reading(lost=True)
        return Reading(
            **values,
            recovery_is_reset=values["recovery_action"] in _RESET_ACTIONS,
            reset_required=RESET_REQUIRED in calls.errors,
            invalid=tuple(dict.fromkeys(calls.invalid)),
        )

    def _read_memory(self) -> dict[str, Any]:
        get = self._calls.get
        memory = get("nvmlDeviceGetMemoryInfo", self._own, pynvml.nvmlMemory_v2)
        if (memory := memory or get("nvmlDeviceGetMemoryInfo", self._own)) is None:
            return {}
        within = self._calls.within
        if (total := within("memory_total_bytes", memory.total, 1, _MAX_MEMORY_BYTES)) is None:
            return {}
        used = within("memory_used_bytes", memory.used, 0, total)
        # The driver works out one from the other, so they are wrong together.
        free = None if used is None else within("memory_free_bytes", memory.free, 0, total)
        return {
            "memory_used_bytes": used,
            "memory_free_bytes": free,
            "memory_total_bytes": total,
            "memory_source": "device",
        }

    def _read_holders(self, values: dict[str, Any]) -> dict[str, Any]:
        get, total = self._calls.get, values.get("memory_total_bytes")
        if total is None:
            return {}
        listed = get("nvmlDeviceGetComputeRunningProcesses_v3", self._own)
        if listed is None:
            listed = get("nvmlDeviceGetComputeRunningProcesses_v2", self._own)
        if listed is None:
            return {}
        processes = [
            (one.pid, self._calls.within("process_memory", one.usedGpuMemory, 0, total))
            for one in listed
        ]
        used = None
        if values["memory_source"] == "device":
            # Read again, or memory that was freed meanwhile would pass for a hidden process's.
            before = values["memory_used_bytes"]
            after = self._read_memory().get("memory_used_bytes")
            used = None if before is None or after is None else min(before, after)
        held = self._holders.split(self._device.id, processes, used)
        return {
            "memory_own_bytes": held.own_bytes,
            "memory_neighbour_bytes": held.neighbour_bytes,
            "neighbour_pid": held.neighbour_pid,
        }

    def _read_load(self) -> dict[str, Any]:
        get, within, card = self._calls.get, self._calls.within, self._card
        rates = get("nvmlDeviceGetUtilizationRates", self._own)
        power = get("nvmlDeviceGetPowerUsage", card) if self._whole else None
        limit = get("nvmlDeviceGetEnforcedPowerLimit", card)
        temperature = get("nvmlDeviceGetTemperatureV", card, pynvml.NVML_TEMPERATURE_GPU)
        if temperature is None:
            temperature = get("nvmlDeviceGetTemperature", card, pynvml.NVML_TEMPERATURE_GPU)
        bits = get("nvmlDeviceGetCurrentClocksEventReasons", card)
        if bits is None:
            bits = get("nvmlDeviceGetCurrentClocksThrottleReasons", card)
        bits = within("clock_reasons", bits, 0, 2**24)
        return {
            "utilization_ratio": within("utilization_ratio", rates and rates.gpu / 100, 0, 1),
            "power_watts": within("power_watts", power and power / 1000, 0, MAX_WATTS),
            "power_limit_watts": within("power_limit_watts", limit and limit / 1000, 1, MAX_WATTS),
            "temperature_celsius": within("temperature_celsius", temperature, -40, 150),
            "clock_reasons": (
                None
                if bits is None
                else [name for bit, name in _CLOCK_REASONS.items() if bits & bit]
            ),
        }

    def _read_health(self) -> dict[str, Any]:
        get, within, card = self._calls.get, self._calls.within, self._card
        values: dict[str, Any] = {}
        for name, kind in (
            ("ecc_corrected", pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            ("ecc_uncorrected", pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        ):
            count = get("nvmlDeviceGetTotalEccErrors", card, kind, pynvml.NVML_VOLATILE_ECC)
            values[name] = within(name, count, 0, _MAX_ECC_ERRORS)
        if remaps := get("nvmlDeviceGetRemappedRows", card):
            rows = remaps[0] + remaps[1]
            values["rows_remapped"] = within("rows_remapped", rows, 0, _MAX_REMAPPED_ROWS)
            for name, flag in (("remap_pending", remaps[2]), ("remap_failed", remaps[3])):
                values[name] = None if within(name, flag, 0, 1) is None else bool(flag)
        fields = get("nvmlDeviceGetFieldValues", card, [_RECOVERY_ACTION_FIELD])
        # A field that failed raises nothing and reads as 0, which would look healthy.
        action = int(fields[0].value.uiVal) if fields and fields[0].nvmlReturn == 0 else None
        return values | {"recovery_action": within("recovery_action", action, 0, 254)}


def _host_memory() -> dict[str, Any]:
    used, total = machine_memory() or (None, None)
    return {
        "memory_used_bytes": used,
        "memory_free_bytes": None if used is None or total is None else total - used,
        "memory_total_bytes": total,
        "memory_source": total and "host",
    }
