"""This process's place among a node's workers: their folder, its row, and how it is woken."""

import os
import select
import socket
import time
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import RLock

from inferpulse.common.node_folder import NodeFolder
from inferpulse.server.workers.row import LAYOUT, WorkerRow
from inferpulse.server.workers.table import WorkerTable
from inferpulse.version import __version__


class Membership:
    def __init__(
        self, supervisor_pid: int, ordinal: int, stall_timeout: float, lock: RLock
    ) -> None:
        """`ordinal` tells apart the wrapped apps of one process. Blocks; raises `OSError`. The
        others see this worker only after `announce`."""
        with ExitStack() as opened:
            variant = zlib.crc32(f"{__version__} {LAYOUT} {ordinal}".encode())
            folder = NodeFolder(supervisor_pid, f"{variant:08x}")
            opened.callback(folder.close)
            self.table = table = WorkerTable(folder.path, stall_timeout, lock)
            opened.callback(table.close)
            self._bell = opened.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            Path(table.socket_of(table.number)).unlink(missing_ok=True)
            self._bell.bind(table.socket_of(table.number))
            self._bell.setblocking(False)
            self._opened = opened.pop_all()
        self.folder = folder.path
        self.node_id = f"{zlib.crc32(folder.path.name.encode()):08x}"

    def announce(self, instance: str) -> None:
        own = self.table.own
        own.instance = int(instance, 16)
        own.heartbeat_at = own.loop_ran_at = time.monotonic()
        own.pid = os.getpid()

    def close(self) -> None:
        self._opened.close()

    def wait(self, timeout: float) -> None:
        """Blocks until this worker is woken."""
        poller = select.poll()
        poller.register(self._bell, select.POLLIN)
        poller.poll(timeout * 1000)
        with suppress(BlockingIOError):
            while self._bell.recv(1):
                pass

    def wake(self, rows: list[WorkerRow]) -> None:
        """Have those workers read the table now. It does not block, so the lock may be held."""
        for number, row in enumerate(self.table.used() if rows else ()):
            if row in rows:
                with suppress(OSError):  # it has been woken already, or has gone
                    self._bell.sendto(b".", self.table.socket_of(number))

    def wake_all(self) -> None:
        self.wake([self.table.own, *self.table.others()])
