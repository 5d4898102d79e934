"""Reads every GPU once, as the monitor would. Run by `gpus.py`, in a process of its own."""

from typing import Any

from msgspec.structs import replace

from inferpulse.companion.devices.device import Device
from inferpulse.companion.devices.driver import DriverError
from inferpulse.companion.devices.nvidia.nvml import Nvml
from inferpulse.schema.devices import DeviceSelection
from inferpulse_app.diagnosis.probe_process import run_as_probe


def read_gpus() -> dict[str, Any] | None:
    """`None` if there is no driver."""
    try:
        nvml = Nvml({})
    except DriverError as error:
        if error.no_driver:
            return None
        raise
    devices = [Device(found) for found in nvml.choose_devices(DeviceSelection()).devices]
    for device in devices:
        # Every process is a neighbour of this one, which says nothing.
        device.take(replace(nvml.read(device.identity), memory_neighbour_bytes=None), 0)
        device.health.on_reading(device.reading, 0)
    driver = nvml.driver_version()
    xid_events = nvml.watch_faults([device.identity for device in devices])
    nvml.close()
    return {"driver": driver, "xid_events": xid_events, "devices": [d.describe() for d in devices]}


if __name__ == "__main__":
    run_as_probe(read_gpus)
