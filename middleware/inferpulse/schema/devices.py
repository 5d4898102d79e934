"""Which devices a node uses, and what is kept of their errors."""

import os
from typing import Literal, NamedTuple

import msgspec

from inferpulse.schema.codes import Cause, MemoryPool

# What a fault means for its device. `application` and `notice` leave it usable.
FaultAction = Literal["application", "notice", "degraded", "reset", "lost"]
# The `error_type` of a death, where it was a front end in a process of its own that died.
FRONT_END_EXITED = "FrontEndExited"


class DeviceSelection(NamedTuple):
    # Indices and ids, in the vendor's spelling. `None` is every card.
    entries: tuple[str, ...] | None = None
    # Indices count as the compute runtime does, which on mixed cards may differ from the driver.
    runtime_order: bool = True
    # False when the node may use only some of them.
    certain: bool = True


class Diagnosis(msgspec.Struct, frozen=True):
    """What may be kept of an error. Its text is not: that may quote a request."""

    cause: Cause = "unknown"
    error_type: str | None = None
    pool: MemoryPool | None = None
    requested_bytes: int | None = None
    # The GPU's own library said that the process can no longer use the device.
    context_lost: bool = False


def visible_devices() -> tuple[str, ...] | None:
    """The entries of `CUDA_VISIBLE_DEVICES`, or `None` if it is not set."""
    if (variable := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    return tuple(entry.strip(" \"'") for entry in variable.split(",")) if variable.strip() else ()
