"""A device's identity and one reading of it. `None` is a value that the device does not give."""

from typing import Literal

import msgspec

CLOCK_REASONS = (
    "idle",
    "application_clocks",
    "software_power_cap",
    "hardware_slowdown",
    "sync_boost",
    "software_thermal",
    "hardware_thermal",
    "power_brake",
    "display",
    "board_limit",
    "reliability",
)
# Below this share of the cores a device is idle. From `BOUND_RATIO` on, a resource limits it.
IDLE_RATIO = 0.1
BOUND_RATIO = 0.5

Workload = Literal["idle", "memory_bound", "compute_bound", "mixed"]


class Identity(msgspec.Struct, frozen=True):
    # The UUID; `index:N` for a card that gave none when we first looked.
    id: str
    index: int
    name: str | None = None
    # For a MIG instance: its card's UUID, and its GPU and compute instance ids.
    parent: str | None = None
    instance: tuple[int, int] | None = None


class Reading(msgspec.Struct, frozen=True):
    memory_used_bytes: int | None = None
    memory_free_bytes: int | None = None
    memory_total_bytes: int | None = None
    # `host` for a device that shares the host's memory: the figures are then the machine's.
    memory_source: Literal["device", "host"] | None = None
    memory_own_bytes: int | None = None
    memory_neighbour_bytes: int | None = None
    neighbour_pid: int | None = None
    # The share of time in which any kernel ran, however little it did.
    utilization_ratio: float | None = None
    # Shares of what the device could do.
    sm_activity_ratio: float | None = None
    tensor_activity_ratio: float | None = None
    memory_bandwidth_ratio: float | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    energy_joules: float | None = None
    temperature_celsius: int | None = None
    clock_reasons: list[str] | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    rows_remapped: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    # The driver's own code for what the device needs; 0 is nothing.
    recovery_action: int | None = None
    recovery_is_reset: bool = False
    # What the driver's errors said, where it gave no values.
    lost: bool = False
    reset_required: bool = False
    # The readings that are `None` because the driver's answer could not be true.
    invalid: tuple[str, ...] = ()

    @property
    def empty(self) -> bool:
        return self == Reading(invalid=self.invalid)

    @property
    def workload(self) -> Workload | None:
        """An estimate."""
        cores, tensor = self.sm_activity_ratio, self.tensor_activity_ratio
        if cores is None or tensor is None or (memory := self.memory_bandwidth_ratio) is None:
            return None
        if max(tensor, memory) >= BOUND_RATIO:
            return "compute_bound" if tensor > memory else "memory_bound"
        return "idle" if max(cores, memory) < IDLE_RATIO else "mixed"
