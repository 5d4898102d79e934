"""Tells attribution what the GPUs are doing."""

from collections.abc import Iterable

from inferpulse.companion.analysis.steps.attribution import GpuState
from inferpulse.companion.analysis.steps.split import Clocks
from inferpulse.companion.devices.hardware import Hardware
from inferpulse.companion.devices.health import SLOWDOWNS


def read_gpu_state(hardware: Hardware, *, has_one_engine: bool, total: int) -> GpuState:
    devices = hardware.gpus.in_use()
    if not devices or not hardware.gpus.certain:
        return GpuState()
    readings = [device.reading for device in devices]
    reasons = {reason for reading in readings for reason in reading.clock_reasons or ()}
    # A card's counter cannot be divided among workers with an engine each, or among MIG slices.
    is_ours = has_one_engine and not any(d.identity.parent for d in devices)
    is_ours &= len(devices) >= total
    # Where this node holds no memory, the neighbour is its engine, started by another parent.
    has_neighbour = any(r.memory_own_bytes and r.memory_neighbour_bytes for r in readings)
    counters = _all_known(reading.energy_joules for reading in readings) if is_ours else None
    watts = _all_known(reading.power_watts for reading in readings)
    return GpuState(_clocks(reasons), counters, sum(watts or ()) or None, has_neighbour)


def _clocks(reasons: set[str]) -> Clocks:
    if reasons & SLOWDOWNS or "software_thermal" in reasons:
        return "held"
    return "capped" if "software_power_cap" in reasons else "free"


def _all_known(values: Iterable[float | None]) -> tuple[float, ...] | None:
    listed = list(values)
    known = tuple(value for value in listed if value is not None)
    return known if len(known) == len(listed) else None
