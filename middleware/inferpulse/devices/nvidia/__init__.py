"""All that is particular to NVIDIA: NVML, Xids, CUDA's device lists and its error texts."""

from collections.abc import Mapping

from inferpulse.devices.driver import Driver, FaultAction


def open_driver(xid_actions: Mapping[int, FaultAction]) -> Driver:
    """Blocks, to load NVML. Raises `DriverError`."""
    from inferpulse.devices.nvidia.nvml import Nvml

    return Nvml(xid_actions)
