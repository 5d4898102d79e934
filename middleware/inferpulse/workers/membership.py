"""This process's place among a node's workers: their folder, its row, and its socket."""

import asyncio
import os
import socket
import time
import zlib
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from threading import RLock
from typing import Any

from inferpulse.events.clock import call_on
from inferpulse.version import __version__
from inferpulse.workers import rpc
from inferpulse.workers.folder import NodeFolder
from inferpulse.workers.row import LAYOUT, WorkerRow
from inferpulse.workers.table import WorkerTable

HEARTBEAT_S = 0.25
# A worker that has been quiet for this long is not waited for.
UNRESPONSIVE_AFTER_S = 1.5


def is_unresponsive(row: WorkerRow) -> bool:
    return bool(time.monotonic() - row.heartbeat_at > UNRESPONSIVE_AFTER_S)


class Membership:
    def __init__(
        self, supervisor_pid: int, ordinal: int, stall_timeout: float, lock: RLock
    ) -> None:
        """Blocks; raises `OSError`. The others see this worker only after `announce`."""
        with ExitStack() as opened:
            variant = zlib.crc32(f"{__version__} {LAYOUT} {ordinal}".encode())
            folder = NodeFolder(supervisor_pid, f"{variant:08x}")
            opened.callback(folder.close)
            self.table = table = WorkerTable(folder.path, stall_timeout, lock)
            opened.callback(table.close)
            self.listener = opened.enter_context(socket.socket(socket.AF_UNIX))
            Path(table.socket_of(table.number)).unlink(missing_ok=True)
            self.listener.bind(table.socket_of(table.number))
            self.listener.listen(128)
            # `PeerServer` runs it, on a thread of its own.
            self.loop = asyncio.SelectorEventLoop()
            opened.callback(self.loop.close)
            self._opened = opened.pop_all()
        self.node_id = f"{zlib.crc32(folder.path.name.encode()):08x}"

    def announce(self, instance: str) -> None:
        own = self.table.own
        own.instance = int(instance, 16)
        own.heartbeat_at = own.loop_ran_at = time.monotonic()
        own.pid = os.getpid()

    def close(self) -> None:
        self._opened.close()

    def wake(self, rows: list[WorkerRow]) -> None:
        """Have those workers read the table now. It does not block, so the lock may be held."""
        for number, row in enumerate(self.table.used() if rows else ()):
            if row in rows:
                call_on(self.loop, partial(rpc.wake, self.table.socket_of(number)))

    def wake_all(self) -> None:
        self.wake([self.table.own, *self.table.others()])

    async def query_peers(
        self, request: rpc.RpcRequest, response_type: Any
    ) -> tuple[list[Any], int]:
        """The answers, and the number of workers that gave none in time."""
        table = self.table
        others = {number: row for number, row in table.taken().items() if row is not table.own}
        answers = []

        async def ask(number: int) -> None:
            with suppress(*rpc.PEER_ERRORS):
                answers.append(await rpc.ask(table.socket_of(number), request, response_type))

        await asyncio.gather(
            *(ask(number) for number, row in others.items() if not is_unresponsive(row))
        )
        return answers, len(others) - len(answers)
