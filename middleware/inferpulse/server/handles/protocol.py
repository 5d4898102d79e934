"""What a handle in another process shares with its server: a channel, a table of flags, and a
count of the bytes that each connection has to send.

All are in a folder that only the server's user can open.
"""

import mmap
import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from inferpulse.schema.facts import Emitted, Reported
from inferpulse.server.node.failures import Failure
from inferpulse.server.requests.reports import Mark

SOCKET_NAME = "reports"
# A flag is overwritten once this many later handles have been passed on.
_FLAGS = 65536
_NUMBER_BYTES = 8


class Address(NamedTuple):
    """All that is pickled of a handle."""

    folder: str
    # It counts the handles that the server has passed on, from 1.
    number: int
    request_id: str
    tenant: str | None


class Connected(msgspec.Struct, array_like=True, tag=True):
    """A connection's first message."""

    # The name of the file that has its count of bytes.
    counter: str


class Marked(msgspec.Struct, array_like=True, tag=True):
    request: str
    mark: Mark


class Failed(msgspec.Struct, array_like=True, tag=True):
    request: str
    failure: Failure


Message = Connected | Reported | Emitted | Marked | Failed


def share_numbers(path: Path, count: int, *, create: bool) -> memoryview:
    """Whole numbers in a mapped file. They start at 0."""
    descriptor = os.open(path, os.O_RDWR | (create and os.O_CREAT), 0o600)
    try:
        if create:  # written, since a hole in a full /dev/shm would be a SIGBUS later
            os.write(descriptor, bytes(count * _NUMBER_BYTES))
        return memoryview(mmap.mmap(descriptor, count * _NUMBER_BYTES)).cast("Q")
    finally:
        os.close(descriptor)


class CancelledFlags:
    """In shared memory, so that asking costs no message, and works for a late reader."""

    def __init__(self, folder: Path, *, create: bool) -> None:
        self._numbers = share_numbers(folder / "cancelled", _FLAGS, create=create)

    def set(self, number: int) -> None:
        self._numbers[number % _FLAGS] = number

    def is_set(self, number: int) -> bool:
        return self._numbers[number % _FLAGS] == number
