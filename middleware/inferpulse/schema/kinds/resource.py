"""The backend, its devices and their memory."""

from typing import Literal

import msgspec

from inferpulse.schema.codes import Cause, DeviceReason, MemoryPool
from inferpulse.schema.payload import Payload, kind


class Failure(Payload):
    cause: Cause | None = None
    error_type: str | None = None


@kind("state", "engine")
class BackendInitializationStarted(Payload):
    """Device set-up and model load begin."""

    backend: str | None = None


@kind("state", "engine")
class BackendInitializationCompleted(Payload):
    """The model is loaded."""

    backend: str | None = None
    duration_s: float | None = None


@kind("terminal", "engine", "wire")
class BackendInitializationFailed(Failure):
    """The engine, or the wrapped app's lifespan, could not start."""


class Device(Payload):
    device: str | None = None


@kind("state", "nvml", "engine")
class DeviceSelected(Device):
    """This node uses the device. `device` is its UUID, or `cpu`."""

    name: str | None = None


@kind("state", "nvml")
class DeviceReady(Device):
    """The device gave its first good reading."""

    memory_total_bytes: int | None = None


class DeviceFault(Device):
    reasons: list[DeviceReason] = msgspec.field(default_factory=list)
    xid: int | None = None


@kind("state", "nvml")
class DeviceDegraded(DeviceFault):
    """Sustained hardware slowdown, rising ECC errors, a pending remap, or a driver that is silent
    or gives no readings."""


@kind("state", "nvml")
class DeviceUnavailable(DeviceFault):
    """The driver asks for a reset, or reported a fatal Xid."""


@kind("state", "nvml", clears=True)
class DeviceRecovered(Device):
    """The device's last condition cleared."""


class Allocation(Payload):
    resource: Literal["weights", "kv_cache"] | None = None
    size_bytes: int | None = None


@kind("state", "engine")
class ResourceAllocationCompleted(Allocation):
    """The weights or the cache were allocated."""


@kind("terminal", "engine")
class ResourceAllocationFailed(Allocation):
    """The weights or the cache could not be allocated."""

    cause: Cause | None = None
    error_type: str | None = None


class Memory(Device):
    pool: MemoryPool | None = None
    used_bytes: int | None = None
    total_bytes: int | None = None
    own_bytes: int | None = None
    neighbour_bytes: int | None = None
    neighbour_pid: int | None = None


@kind("state", "nvml", "host")
class MemoryPressureCrossed(Memory):
    """A pool is nearly out of memory. On a device this is judged by free bytes, never by a
    percentage: vLLM fills the card on purpose. `own_bytes` of it are held by this node's processes
    and `neighbour_bytes` by others, of which `neighbour_pid` holds most."""


@kind("state", "nvml", "host", clears=True)
class MemoryPressureCleared(Memory):
    """The pool has room again."""


@kind("terminal", "engine", "wire", "host", "training")
class OutOfMemoryCondition(Memory):
    """An allocation failed, or the kernel killed a process. The pool's figures are its last
    reading, as in `memory_pressure_crossed`; `requests` are this process's ids in flight (the
    oldest 256)."""

    requested_bytes: int | None = None
    error_type: str | None = None
    requests: list[str] = msgspec.field(default_factory=list)


@kind("state", "engine")
class BackendFallbackActivated(Payload):
    """The engine chose another backend than its first choice."""

    component: str | None = None
    wanted: str | None = None
    chosen: str | None = None


@kind("state", "engine")
class CpuFallbackActivated(Payload):
    """The model is served on the CPU, because no accelerator was found."""


@kind("state", "engine", "nvml", "wire")
class ComputeFailure(Device):
    """A step raised, logits were NaN, the driver reported an application Xid, or the process lost
    its GPU context for good. Only the last names a `first_failed_request`."""

    trigger: Literal["step_raised", "nan_logits", "xid", "context_lost"] | None = None
    error_type: str | None = None
    xid: int | None = None
    first_failed_request: str | None = None


@kind("state", "nvml")
class DeviceLost(Device):
    """The device fell off the bus."""

    xid: int | None = None


@kind("state", "nvml", clears=True)
class DeviceReset(Device):
    """Inferred: the driver asked for a reset, and the device is back with none pending."""
