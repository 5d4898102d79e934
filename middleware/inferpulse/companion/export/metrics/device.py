"""GPU and host series, under OpenTelemetry's `hw.*` names where it has them."""

from collections.abc import Callable

from inferpulse.companion.devices.device import Device
from inferpulse.companion.devices.reading import CLOCK_REASONS, Reading
from inferpulse.schema.kinds.resource import Memory
from inferpulse.schema.series import Labels, Metric, Series, known

_ID = ("hw.id", "hw.name")
_TYPED = (*_ID, "hw.type")

UTILIZATION = Metric(
    "hw.gpu.utilization", "gauge", "1", "Share of time that the GPU was busy.", _ID
)
SM_ACTIVITY = Metric(
    "inferpulse.gpu_sm_activity", "gauge", "1", "Share of the GPU's SMs that were at work.", _ID
)
TENSOR_ACTIVITY = Metric(
    "inferpulse.gpu_tensor_activity", "gauge", "1", "Share of time that tensor cores worked.", _ID
)
BANDWIDTH = Metric(
    "inferpulse.gpu_memory_bandwidth", "gauge", "1", "Share of peak memory bandwidth in use.", _ID
)
MEMORY_HELD = Metric(
    "inferpulse.gpu_memory_held",
    "gauge",
    "By",
    "GPU memory by who holds it: `own` processes or a `neighbour`.",
    (*_ID, "holder"),
)
UNIFIED = Metric(
    "inferpulse.gpu_unified_memory", "gauge", "", "1 if its memory figures are the host's.", _ID
)
INVALID = Metric(
    "inferpulse.gpu_invalid_readings",
    "counter",
    "",
    "Values from the driver that could not be true, and were left out.",
    (*_ID, "reading"),
)
MEMORY_USED = Metric("hw.gpu.memory.usage", "updown", "By", "GPU memory in use.", _ID)
MEMORY_LIMIT = Metric("hw.gpu.memory.limit", "updown", "By", "Size of the GPU's memory.", _ID)
MEMORY_SHARE = Metric("hw.gpu.memory.utilization", "gauge", "1", "Share of GPU memory in use.", _ID)
POWER = Metric("hw.power", "gauge", "W", "Power draw.", _TYPED)
ENERGY = Metric("hw.energy", "counter", "J", "Energy used since the driver was loaded.", _TYPED)
TEMPERATURE = Metric("hw.temperature", "gauge", "Cel", "GPU temperature.", _ID)
ERRORS = Metric(
    "hw.errors", "counter", "{error}", "ECC errors since the last reset.", (*_TYPED, "error.type")
)
STATUS = Metric(
    "hw.status", "updown", "1", "1 for the device's state, 0 for the others.", (*_TYPED, "hw.state")
)
CLOCK_LIMITS = Metric(
    "inferpulse.gpu_clock_limited",
    "gauge",
    "",
    "1 while the reason holds clocks down.",
    (*_ID, "reason"),
)
REMAPPED = Metric("inferpulse.gpu_remapped_rows", "gauge", "", "Memory rows remapped so far.", _ID)
XIDS = Metric("inferpulse.gpu_xids", "counter", "", "Xid events, by number.", (*_ID, "xid"))
TOKEN_ENERGY = Metric(
    "inferpulse.energy_per_output_token",
    "gauge",
    "J",
    "GPU energy over output tokens in the last minute, idle time included.",
)
HOST_USED = Metric(
    "inferpulse.host_memory_used", "gauge", "By", "Host memory in use, less page cache."
)
HOST_LIMIT = Metric(
    "inferpulse.host_memory_limit", "gauge", "By", "The limit that host memory is nearest."
)

_STATES = {"ok": "ok", "degraded": "degraded", "needs_reset": "failed", "lost": "failed"}


def collect_devices(
    devices: list[Device], host: Memory, token_joules: float | None
) -> list[Series]:
    def each(metric: Metric, points: Callable[[Device], dict[Labels, float | None]]) -> Series:
        typed = ("gpu",) if "hw.type" in metric.labels else ()
        values = {
            (device.identity.id, device.identity.name or "", *typed, *labels): value
            for device in devices
            for labels, value in points(device).items()
        }
        return known(metric, values)

    series = [
        each(UTILIZATION, lambda d: {(): d.reading.utilization_ratio}),
        each(SM_ACTIVITY, lambda d: {(): d.reading.sm_activity_ratio}),
        each(TENSOR_ACTIVITY, lambda d: {(): d.reading.tensor_activity_ratio}),
        each(BANDWIDTH, lambda d: {(): d.reading.memory_bandwidth_ratio}),
        each(MEMORY_HELD, _holders),
        each(UNIFIED, lambda d: {(): 1 if d.reading.memory_source == "host" else None}),
        each(INVALID, lambda d: {(name,): count for name, count in d.invalid_readings.items()}),
        each(MEMORY_USED, lambda d: {(): d.reading.memory_used_bytes}),
        each(MEMORY_LIMIT, lambda d: {(): d.reading.memory_total_bytes}),
        each(MEMORY_SHARE, lambda d: {(): _memory_share(d.reading)}),
        each(POWER, lambda d: {(): d.reading.power_watts}),
        each(ENERGY, lambda d: {(): d.reading.energy_joules}),
        each(TEMPERATURE, lambda d: {(): d.reading.temperature_celsius}),
        each(ERRORS, _errors),
        each(STATUS, _states),
        each(CLOCK_LIMITS, _clock_limits),
        each(REMAPPED, lambda d: {(): d.reading.rows_remapped}),
        each(XIDS, lambda d: {(str(number),): count for number, count in d.xids.items()}),
        known(TOKEN_ENERGY, {(): token_joules}),
        known(HOST_USED, {(): host.used_bytes}),
        known(HOST_LIMIT, {(): host.total_bytes}),
    ]
    return [one for one in series if one.points]


def _memory_share(reading: Reading) -> float | None:
    used, total = reading.memory_used_bytes, reading.memory_total_bytes
    return used / total if used is not None and total else None


def _holders(device: Device) -> dict[Labels, float | None]:
    reading = device.reading
    return {("own",): reading.memory_own_bytes, ("neighbour",): reading.memory_neighbour_bytes}


def _errors(device: Device) -> dict[Labels, float | None]:
    reading = device.reading
    return {("corrected",): reading.ecc_corrected, ("uncorrected",): reading.ecc_uncorrected}


def _states(device: Device) -> dict[Labels, float | None]:
    current = _STATES.get(device.health.status)
    return {(state,): int(state == current) for state in _STATES.values() if current}


def _clock_limits(device: Device) -> dict[Labels, float | None]:
    active = device.reading.clock_reasons
    return {} if active is None else {(name,): int(name in active) for name in CLOCK_REASONS}
