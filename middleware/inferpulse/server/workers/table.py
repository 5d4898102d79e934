"""The mapped file in which each worker has a row.

A worker holds its row by a file lock, which the kernel frees when the process ends.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import time
from pathlib import Path
from threading import RLock

from inferpulse.server.workers.row import WorkerDeath, WorkerRow

MAX_WORKERS = 128
# With no heartbeat for this long, a whole process is frozen: stopped, or stuck with the GIL.
FROZEN_AFTER_S = 5.0


class WorkerTable:
    def __init__(self, folder: Path, stall_timeout: float, lock: RLock) -> None:
        """Takes a row. Blocks; raises `OSError`."""
        self._folder = folder
        self._node_lock = lock
        self._stall_timeout = max(stall_timeout, 1.0)
        self._frozen_after = min(self._stall_timeout, FROZEN_AFTER_S)
        # Closing any descriptor of the file ends a process's locks on it, so there is only this.
        self._descriptor = os.open(folder / "table", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            size = ctypes.sizeof(WorkerRow) * MAX_WORKERS
            # Reserved now: a write to a page that a full file system cannot back is a SIGBUS.
            reserve = getattr(os, "posix_fallocate", lambda fd, _, size: os.ftruncate(fd, size))
            reserve(self._descriptor, 0, size)
            self._rows = list(
                (WorkerRow * MAX_WORKERS).from_buffer(mmap.mmap(self._descriptor, size))
            )
            self.number = next(filter(self._lock_row, range(MAX_WORKERS)), -1)
            if self.number < 0:
                raise OSError(f"a node can have {MAX_WORKERS} workers, and has them")
        except OSError:
            os.close(self._descriptor)
            raise
        self.own = self._rows[self.number]
        self.own.first_taken_at = self.own.first_taken_at or time.monotonic()
        self._used = self.number + 1
        # The row's last holder may have died with nobody left to notice.
        self._deaths: list[WorkerDeath] = self.own.release()

    def used(self) -> list[WorkerRow]:
        """Every row that has had a worker, by number."""
        while self._used < MAX_WORKERS and self._rows[self._used].first_taken_at:
            self._used += 1
        return self._rows[: self._used]

    def taken(self) -> dict[int, WorkerRow]:
        return {number: row for number, row in enumerate(self.used()) if row.pid}

    def is_hung(self, row: WorkerRow, now: float) -> bool:
        # An app may compute on its event loop, so that gets as long as an engine does.
        return row is not self.own and bool(
            now - row.heartbeat_at > self._frozen_after
            or now - row.loop_ran_at > self._stall_timeout
        )

    def others(self) -> list[WorkerRow]:
        """The rows of the other workers that are alive and not hung."""
        now, own = time.monotonic(), self.own
        return [s for s in self.used() if s.pid and s is not own and not self.is_hung(s, now)]

    def release_dead_workers(self) -> list[WorkerDeath]:
        deaths, self._deaths = self._deaths, []
        for number, row in self.taken().items():
            if row is not self.own and self._lock_row(number):
                deaths += row.release()
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, number)
        return deaths

    def socket_of(self, number: int) -> str:
        return str(self._folder / f"{number}.sock")

    def work_file_of(self, number: int) -> Path:
        """It names what that worker's drain waits for."""
        return self._folder / f"{number}.json"

    def close(self) -> None:
        with self._node_lock:  # requests are counted in the row under it
            self.own.release()
            # From here on the row may be another worker's.
            self.own = WorkerRow()
        os.close(self._descriptor)

    def _lock_row(self, number: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        return True
