"""A device's identity and one reading of it. `None` is a value that the device does not give."""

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


class Identity(msgspec.Struct, frozen=True):
    # The UUID; `index:N` for a card that was already lost when we first looked.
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
    utilization_ratio: float | None = None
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

    @property
    def empty(self) -> bool:
        return self == _EMPTY


_EMPTY = Reading()
