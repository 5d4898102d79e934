"""This process as one of a node's workers: joining, its thread, and leaving.

The thread has an event loop of its own, so a worker whose app blocks the server's still answers.
"""

import asyncio
import os
import socket
import threading
import time
import zlib
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from inferpulse.events.clock import call_on
from inferpulse.export.node_api import NodeApi
from inferpulse.runtime import Runtime
from inferpulse.version import __version__
from inferpulse.workers import rpc
from inferpulse.workers.export_share import own_share
from inferpulse.workers.folder import NodeFolder
from inferpulse.workers.peers import TablePeers
from inferpulse.workers.relay import EventSource
from inferpulse.workers.reports import Reports
from inferpulse.workers.row import LAYOUT, WorkerRow
from inferpulse.workers.shutdown import WorkerShutdown
from inferpulse.workers.sync import PeerSync
from inferpulse.workers.table import WorkerTable

BEAT_S = 0.25
BEATS_PER_REPORT = 4
# A worker that has been quiet for this long is not waited for.
QUIET_S = 1.5


def is_quiet(row: WorkerRow) -> bool:
    return bool(time.monotonic() - row.heard_at > QUIET_S)


class Member:
    def __init__(self, runtime: Runtime, supervisor: int, ordinal: int) -> None:
        """`ordinal` tells apart the wrapped apps of one process. Blocks; raises `OSError`."""
        self._runtime = runtime
        with ExitStack() as opened:
            variant = zlib.crc32(f"{__version__} {LAYOUT} {ordinal}".encode())
            folder = NodeFolder(supervisor, f"{variant:08x}")
            opened.callback(folder.close)
            self.table = table = WorkerTable(folder.path, runtime.config.stall_timeout)
            opened.callback(table.close)
            deaths = table.own.release()
            self._listener = opened.enter_context(socket.socket(socket.AF_UNIX))
            Path(table.socket_of(table.number)).unlink(missing_ok=True)
            self._listener.bind(table.socket_of(table.number))
            self._listener.listen(128)
            self.reports = Reports(runtime, table)
            self._loop = asyncio.SelectorEventLoop()
            self._opened = opened.pop_all()
        self.node_id = f"{zlib.crc32(folder.path.name.encode()):08x}"
        self._own_view = NodeApi(runtime)
        self._left = asyncio.Event()
        self._answering: set[asyncio.Task[Any]] = set()
        runtime.node.join(peers := TablePeers(runtime, table, self._nudge))
        self.upkeep = PeerSync(runtime, table, peers, self.reports)
        self.departure = WorkerShutdown(
            table, runtime.node.drain, supervisor, lambda: self._nudge([table.own, *table.others()])
        )
        runtime.collect_for_export = partial(own_share, runtime)
        runtime.output = self.reports.output
        self._events = EventSource(runtime, lambda: self.upkeep.is_reporter)
        self._thread = threading.Thread(target=self._run, name="inferpulse-workers", daemon=True)

        own = table.own
        own.instance = int(runtime.bus.instance, 16)
        own.heard_at = own.loop_ran_at = time.monotonic()
        own.pid = os.getpid()
        with runtime.bus.lock:
            peers.post_conditions()
        self.upkeep.report_deaths(deaths)
        self._keep_up(with_reports=True)
        self._thread.start()

    def show_life(self) -> None:
        """Call it once on the server's loop. The others take that loop's silence for a hang."""
        if self._thread.is_alive():
            self.table.own.loop_ran_at = time.monotonic()
            asyncio.get_running_loop().call_later(BEAT_S, self.show_life)

    async def ask_others(self, question: rpc.Question, shape: Any) -> tuple[list[Any], int]:
        """The answers, and the number of workers that gave none in time."""
        table = self.table
        others = {number: row for number, row in table.taken().items() if row is not table.own}
        answers = []

        async def ask(number: int) -> None:
            with suppress(*rpc.NO_ANSWER):
                answers.append(await rpc.ask(table.socket_of(number), question, shape))

        await asyncio.gather(*(ask(n) for n, s in others.items() if not is_quiet(s)))
        return answers, len(others) - len(answers)

    async def sync(self) -> None:
        """Afterwards every worker that answers has acted on the table, and we have its report."""
        await self._on_thread(self._sync())

    def leave(self) -> None:
        """Blocks while the last events and counts are handed on."""
        call_on(self._loop, self._left.set)
        self._thread.join(2 * rpc.TIMEOUT_S)

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        except Exception as error:
            self._runtime.errors.note("workers", error)
        finally:
            with self._runtime.bus.lock:
                self._opened.close()
            self._loop.close()

    async def _serve(self) -> None:
        server = await asyncio.start_unix_server(self._answer, sock=self._listener)
        beats = 0
        while not self._left.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._left.wait(), BEAT_S)
            beats += 1
            self._keep_up(with_reports=beats % BEATS_PER_REPORT == 0 or self._left.is_set())
        server.close()
        self._events.close()
        if self._answering:
            await asyncio.wait(self._answering, timeout=rpc.TIMEOUT_S / 2)
        unfinished = asyncio.all_tasks() - {asyncio.current_task()}
        for task in unfinished:
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)

    async def _sync(self) -> None:
        await self.ask_others(rpc.Sync(), None)
        self._keep_up(with_reports=True)

    def _keep_up(self, *, with_reports: bool) -> None:
        try:
            self.upkeep.follow_table()
            if with_reports:
                self.upkeep.exchange_reports()
        except Exception as error:
            self._runtime.errors.note("workers", error)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection, task = rpc.PeerConnection(reader, writer), asyncio.current_task()
        if task is not None:
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        try:
            match await connection.receive(rpc.Question):
                case rpc.Sync():
                    self._keep_up(with_reports=True)
                    await connection.send(None)
                case rpc.Find(any_id):
                    await connection.send((await self._own_view.find(any_id))[0])
                case rpc.List(search):
                    await connection.send(await self._own_view.search(search))
                case rpc.Follow() as follow:
                    await self._events.serve(connection, follow)
        except EOFError:
            self._keep_up(with_reports=False)
        except (OSError, asyncio.CancelledError):
            pass  # the caller gave up, or we are leaving
        except Exception as error:
            self._runtime.errors.note("workers", error)
        finally:
            connection.close()

    async def _on_thread(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            done = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))
        except RuntimeError:  # we have left, and the last reports stand
            work.close()
        else:
            await asyncio.wait([done], timeout=3 * rpc.TIMEOUT_S)

    def _nudge(self, rows: list[WorkerRow]) -> None:
        """From the thread, since the caller may hold the bus's lock."""
        for number, row in enumerate(self.table.used() if rows else ()):
            if row in rows:
                call_on(self._loop, partial(rpc.nudge, self.table.socket_of(number)))
