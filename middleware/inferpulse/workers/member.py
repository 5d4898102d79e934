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
from inferpulse.overview import Overview
from inferpulse.runtime import Runtime
from inferpulse.version import __version__
from inferpulse.workers import calls
from inferpulse.workers.board import Board
from inferpulse.workers.departure import Departure
from inferpulse.workers.export_share import own_share
from inferpulse.workers.folder import NodeFolder
from inferpulse.workers.peers import BoardPeers
from inferpulse.workers.relay import EventSource
from inferpulse.workers.reports import Reports
from inferpulse.workers.seat import LAYOUT, Seat
from inferpulse.workers.upkeep import Upkeep

BEAT_S = 0.25
BEATS_PER_REPORT = 4
# A worker that has been quiet for this long is not waited for.
QUIET_S = 1.5


def is_quiet(seat: Seat) -> bool:
    return bool(time.monotonic() - seat.heard_at > QUIET_S)


class Member:
    def __init__(self, runtime: Runtime, supervisor: int, ordinal: int) -> None:
        """`ordinal` tells apart the wrapped apps of one process. Blocks; raises `OSError`."""
        self._runtime = runtime
        with ExitStack() as opened:
            variant = zlib.crc32(f"{__version__} {LAYOUT} {ordinal}".encode())
            folder = NodeFolder(supervisor, f"{variant:08x}")
            opened.callback(folder.close)
            self.board = board = Board(folder.path, runtime.config.stall_timeout)
            opened.callback(board.close)
            deaths = board.own.vacate()
            self._listener = opened.enter_context(socket.socket(socket.AF_UNIX))
            Path(board.socket_of(board.number)).unlink(missing_ok=True)
            self._listener.bind(board.socket_of(board.number))
            self._listener.listen(128)
            self.reports = Reports(runtime, board)
            self._loop = asyncio.SelectorEventLoop()
            self._opened = opened.pop_all()
        self.node_id = f"{zlib.crc32(folder.path.name.encode()):08x}"
        self._own_view = Overview(runtime)
        self._left = asyncio.Event()
        self._answering: set[asyncio.Task[Any]] = set()
        runtime.node.join(peers := BoardPeers(runtime, board, self._nudge))
        self.upkeep = Upkeep(runtime, board, peers, self.reports)
        self.departure = Departure(
            board, runtime.node.drain, supervisor, lambda: self._nudge([board.own, *board.others()])
        )
        runtime.collect_for_export = partial(own_share, runtime)
        runtime.output = self.reports.output
        self._events = EventSource(runtime, lambda: self.upkeep.is_reporter)
        self._thread = threading.Thread(target=self._run, name="inferpulse-workers", daemon=True)

        own = board.own
        own.instance = int(runtime.bus.instance, 16)
        own.heard_at = own.loop_ran_at = time.monotonic()
        own.pid = os.getpid()
        with runtime.bus.lock:
            peers.post_conditions()
        self.upkeep.mourn(deaths)
        self._keep_up(with_reports=True)
        self._thread.start()

    def show_life(self) -> None:
        """Call it once on the server's loop. The others take that loop's silence for a hang."""
        if self._thread.is_alive():
            self.board.own.loop_ran_at = time.monotonic()
            asyncio.get_running_loop().call_later(BEAT_S, self.show_life)

    async def ask_others(self, question: calls.Question, shape: Any) -> tuple[list[Any], int]:
        """The answers, and the number of workers that gave none in time."""
        board = self.board
        others = {number: seat for number, seat in board.taken().items() if seat is not board.own}
        answers = []

        async def ask(number: int) -> None:
            with suppress(*calls.NO_ANSWER):
                answers.append(await calls.ask(board.socket_of(number), question, shape))

        await asyncio.gather(*(ask(n) for n, s in others.items() if not is_quiet(s)))
        return answers, len(others) - len(answers)

    async def sync(self) -> None:
        """Afterwards every worker that answers has acted on the board, and we have its report."""
        await self._on_thread(self._sync())

    def leave(self) -> None:
        """Blocks while the last events and counts are handed on."""
        call_on(self._loop, self._left.set)
        self._thread.join(2 * calls.TIMEOUT_S)

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        except Exception as error:
            self._runtime.faults.note("workers", error)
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
            await asyncio.wait(self._answering, timeout=calls.TIMEOUT_S / 2)
        unfinished = asyncio.all_tasks() - {asyncio.current_task()}
        for task in unfinished:
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)

    async def _sync(self) -> None:
        await self.ask_others(calls.Sync(), None)
        self._keep_up(with_reports=True)

    def _keep_up(self, *, with_reports: bool) -> None:
        try:
            self.upkeep.follow_board()
            if with_reports:
                self.upkeep.exchange_reports()
        except Exception as error:
            self._runtime.faults.note("workers", error)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        line, task = calls.Line(reader, writer), asyncio.current_task()
        if task is not None:
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        try:
            match await line.receive(calls.Question):
                case calls.Sync():
                    self._keep_up(with_reports=True)
                    await line.send(None)
                case calls.Find(any_id):
                    await line.send((await self._own_view.find(any_id))[0])
                case calls.List(search):
                    await line.send(await self._own_view.search(search))
                case calls.Follow() as follow:
                    await self._events.serve(line, follow)
        except EOFError:
            self._keep_up(with_reports=False)
        except (OSError, asyncio.CancelledError):
            pass  # the caller gave up, or we are leaving
        except Exception as error:
            self._runtime.faults.note("workers", error)
        finally:
            line.close()

    async def _on_thread(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            done = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))
        except RuntimeError:  # we have left, and the last reports stand
            work.close()
        else:
            await asyncio.wait([done], timeout=3 * calls.TIMEOUT_S)

    def _nudge(self, seats: list[Seat]) -> None:
        """From the thread, since the caller may hold the bus's lock."""
        for number, seat in enumerate(self.board.used() if seats else ()):
            if seat in seats:
                call_on(self._loop, partial(calls.nudge, self.board.socket_of(number)))
