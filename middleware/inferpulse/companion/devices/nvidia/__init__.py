"""All that is particular to NVIDIA: NVML, Xids, CUDA's device lists and its error texts."""

from collections.abc import Mapping

from inferpulse.companion.devices.driver import Driver
from inferpulse.schema.devices import FaultAction


def open_driver(xid_actions: Mapping[int, FaultAction], top_pid: int | None = None) -> Driver:
    """Blocks, to load NVML. Raises `DriverError`. The node is `top_pid` and all below that."""
    from inferpulse.companion.devices.nvidia.nvml import Nvml

    return Nvml(xid_actions, top_pid)
