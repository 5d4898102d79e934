"""Which processes write to a history folder, and which ended without stopping. It blocks.

Each holds a lock on a small file of its own, and deletes the file when it stops. That works on a
full disk too. A file that nobody has locked was left by a process that did not stop.
"""

import fcntl
import os
import socket
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

from inferpulse.common.state_dir import staged_file
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.history.folder import HistoryFolder, try_lock
from inferpulse.version import __version__

# Some network mounts keep each machine's locks to itself. So a process on another machine is
# also taken to be alive while it has touched its file within this time.
OTHER_MACHINE_TIMEOUT_S = 30.0
# The file is rewritten in place, in one write that needs no further room on the disk.
_FILE_BYTES = 2048

_held: "weakref.WeakSet[IO[bytes]]" = weakref.WeakSet()


class Run(msgspec.Struct, frozen=True):
    """One companion, from its start to its end."""

    instance: str
    node: str
    node_id: str
    host: str
    pid: int
    version: str
    started_at: float
    boot_id: str
    # The name of the one that it writes.
    segment: str | None = None
    # Its last write failed, so the segment does not have what is in flight.
    is_behind: bool = False


class FoundRun(NamedTuple):
    run: Run
    path: Path
    seen_at: float
    is_locked: bool

    @property
    def is_alive(self) -> bool:
        is_recent = time.time() - self.seen_at < OTHER_MACHINE_TIMEOUT_S
        return self.is_locked or (is_recent and self.run.boot_id != boot_id())


class RunFile:
    def __init__(self, node: NodeIdentity, instance: str, pid: int) -> None:
        """`pid` is the server's."""
        process = socket.gethostname(), pid, __version__, time.time(), boot_id()
        self.run = Run(instance, node.name, node.id, *process)
        self._path = Path()
        self._file: IO[bytes] | None = None

    def touch(self, folder: HistoryFolder) -> None:
        """Makes it, the first time and if somebody has deleted it."""
        self._path = folder.path / f"run-{self.run.instance}.json"
        if self._file is not None:
            with suppress(FileNotFoundError):
                return os.utime(self._path)
            self._file.close()
            self._file = None
        with staged_file(self._path.parent, self._content()) as staged:
            file = staged.open("r+b", buffering=0)
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
                staged.rename(self._path)
            except OSError:
                file.close()
                raise
        _held.add(file)
        self._file = file
        return None

    def update(self, **changes: Any) -> None:
        before, self.run = self.run, msgspec.structs.replace(self.run, **changes)
        if self._file is not None and self.run != before:
            os.pwrite(self._file.fileno(), self._content(), 0)
            os.fsync(self._file.fileno())

    def remove(self) -> None:
        if self._file is not None:
            with self._file:
                self._path.unlink(missing_ok=True)

    def _content(self) -> bytes:
        return msgspec.json.encode(self.run).ljust(_FILE_BYTES)


def find_runs(folder: HistoryFolder) -> list[FoundRun]:
    found = []
    for path in folder.files("run-*.json"):
        with (
            suppress(FileNotFoundError, msgspec.DecodeError, UnicodeError),
            path.open("rb") as file,
        ):
            is_locked = not try_lock(file.fileno(), fcntl.LOCK_SH)
            run = msgspec.json.decode(file.read(_FILE_BYTES), type=Run)
            # By path, after the lock: one that has stopped since we opened its file is left out.
            found.append(FoundRun(run, path, path.stat().st_mtime, is_locked))
    return found


def boot_id() -> str:
    """The same in every container of one machine, until it reboots."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return os.uname().nodename


def _close_in_child() -> None:
    """A forked child that outlived us would keep the lock, and we would look alive."""
    for file in list(_held):
        file.close()


os.register_at_fork(after_in_child=_close_in_child)
