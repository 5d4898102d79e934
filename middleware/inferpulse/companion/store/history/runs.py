"""Which processes write to a history folder, and which ended without stopping. It blocks.

Each describes itself in a small file, holds a lock on an empty one beside it, and deletes both when
it stops. That works on a full disk too. If nobody has the lock, the process did not stop. The files
are two because on SMB nobody else can read a file that is locked.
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
    """One companion, from its start to its end.

    A release that writes format 1 requires an `instance` here. Since there is none, it does not
    take a run of ours, whose file is not locked, for one that has died."""

    node: str
    node_id: str
    host: str
    pid: int
    version: str
    started_at: float
    boot_id: str
    # `None` from a release that writes format 1.
    max_bytes: int | None = None
    # The names of the files that it writes.
    segment: str | None = None
    refused_segment: str | None = None
    # Its last write failed, so the segment does not have what is in flight.
    is_behind: bool = False

    @property
    def segments(self) -> set[str]:
        return {name for name in (self.segment, self.refused_segment) if name is not None}


class FoundRun(NamedTuple):
    run: Run
    path: Path
    seen_at: float
    is_locked: bool

    @property
    def instance(self) -> str:
        return self.path.stem.removeprefix("run-")

    @property
    def is_alive(self) -> bool:
        is_recent = time.time() - self.seen_at < OTHER_MACHINE_TIMEOUT_S
        return self.is_locked or (is_recent and self.run.boot_id != boot_id())

    @property
    def writes_format_1(self) -> bool:
        return self.run.max_bytes is None and self.is_alive


class RunFile:
    def __init__(self, node: NodeIdentity, instance: str, pid: int, max_bytes: int) -> None:
        """`pid` is the server's."""
        process = socket.gethostname(), pid, __version__, time.time(), boot_id()
        self.run = Run(node.name, node.id, *process, max_bytes)
        self.instance = instance
        self._path = Path()
        self._lock: IO[bytes] | None = None

    def touch(self, folder: HistoryFolder) -> None:
        """Makes the two files, the first time and if somebody has deleted one."""
        self._path = folder.path / f"run-{self.instance}.json"
        if self._lock is not None:
            with suppress(FileNotFoundError):
                _lock_of(self._path).stat()
                return os.utime(self._path)
            self._lock.close()
            self._lock = None
        lock = open(os.open(_lock_of(self._path), os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0)  # noqa: SIM115
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with staged_file(folder.path, self._content()) as staged:
                staged.rename(self._path)
        except OSError:
            lock.close()
            delete_run(self._path)
            raise
        _held.add(lock)
        self._lock = lock
        return None

    def update(self, **changes: Any) -> None:
        before, self.run = self.run, msgspec.structs.replace(self.run, **changes)
        if self._lock is not None and self.run != before:
            with self._path.open("r+b", buffering=0) as file:
                file.write(self._content())
                os.fsync(file.fileno())

    def remove(self) -> None:
        if self._lock is not None:
            with self._lock:
                delete_run(self._path)

    def _content(self) -> bytes:
        return msgspec.json.encode(self.run).ljust(_FILE_BYTES)


def find_runs(folder: HistoryFolder) -> list[FoundRun]:
    found = []
    for path in folder.files("run-*.json"):
        with suppress(FileNotFoundError, msgspec.DecodeError, UnicodeError):
            run = msgspec.json.decode(path.read_bytes(), type=Run)
            is_locked = _is_locked(path if run.max_bytes is None else _lock_of(path))
            # After the lock: one that has stopped since we read its file is left out.
            found.append(FoundRun(run, path, path.stat().st_mtime, is_locked))
    return found


def delete_run(path: Path) -> None:
    path.unlink(missing_ok=True)
    _lock_of(path).unlink(missing_ok=True)


def boot_id() -> str:
    """The same in every container of one machine, until it reboots."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return os.uname().nodename


def _lock_of(path: Path) -> Path:
    return path.with_suffix(".lock")


def _is_locked(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return not try_lock(file.fileno(), fcntl.LOCK_SH)
    return False


def _close_in_child() -> None:
    """A forked child that outlived us would keep the lock, and we would look alive."""
    for file in list(_held):
        file.close()


os.register_at_fork(after_in_child=_close_in_child)
