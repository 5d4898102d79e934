"""What the monitor needs from a vendor's driver."""

from typing import NamedTuple, Protocol

from inferpulse.companion.devices.reading import Identity, Reading
from inferpulse.schema.devices import DeviceSelection, FaultAction


class DriverError(Exception):
    def __init__(self, message: str, *, no_driver: bool = False) -> None:
        super().__init__(message)
        self.no_driver = no_driver


class ChosenDevices(NamedTuple):
    devices: list[Identity]
    # Whether the node is known to use every one of them.
    certain: bool
    # The entry that matched no single device, and so ended the list.
    bad_entry: str | None


class DriverFault(NamedTuple):
    """An error that the driver announces, such as an Xid."""

    devices: list[str]
    number: int
    action: FaultAction


class Driver(Protocol):
    """Any call can hang on a faulty driver, so only the monitor's thread calls."""

    def choose_devices(self, selection: DeviceSelection) -> ChosenDevices:
        """Raises `DriverError` if the driver does not list its devices."""

    def read(self, device: Identity) -> Reading: ...

    def watch_faults(self, devices: list[Identity]) -> bool:
        """Returns whether every one of them will announce its faults."""

    def wait_for_fault(self, timeout: float) -> DriverFault | None:
        """Raises `DriverError` if it could not wait, and the caller must then pause by itself."""

    def close(self) -> None: ...
