"""How SGLang's server stops: at SIGTERM, and when one of its processes dies.

SGLang takes both signals from uvicorn at its first request. At SIGQUIT, which tells it of a death,
it kills every process at once, so clients would get no error and no incident would be written.
"""

import asyncio
import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from inferpulse.common.streams import write_or_drop
from inferpulse.engines import Diagnosis, Engine, Server

# After a death, how long SGLang's own kill is put off. Only uvicorn can be told to stop sooner.
EXIT_TIMEOUT_S = 10.0
_EXIT_WITHOUT_UVICORN_S = 2.0
# For the scheduler to confirm the aborts of requests that a drain has cut.
_ABORT_TIMEOUT_S = 1.0


class ServerControl:
    def __init__(self, engine: Engine, manager: Any, has_work: Callable[[], bool]) -> None:
        self._engine = engine
        self._manager = manager
        self._has_work = has_work
        self._is_shared = manager.tokenizer_ipc_name is not None
        self._loop = asyncio.get_running_loop()
        self._uvicorn: Any = None
        self._has_signals = self._signalled = self._is_stopping = self.is_gone = False
        self._task: asyncio.Task[None] | None = None

    def take_signals(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        owner = getattr(signal.getsignal(signal.SIGINT), "__self__", None)
        self._uvicorn = owner if type(owner).__module__.startswith("uvicorn.") else None
        self._manager.auto_create_handle_loop()  # or it would replace our handlers later
        self._loop.add_signal_handler(signal.SIGQUIT, self._on_sigquit)
        self._has_signals = True

    def server(self) -> Server | None:
        """Under Granian, only SGLang's own hook can stop it, and a worker has none."""
        has_hook = getattr(self._manager, "_server_stop_hook", None) is not None
        if not (self._has_signals and (self._uvicorn is not None or has_hook)):
            return None
        supervisor_pid = os.getppid() if self._is_shared else None
        return Server(self._uvicorn, self._take_sigterm, self._stop, supervisor_pid)

    def on_engine_gone(self, found: Diagnosis | None) -> None:
        """`found` is the cause, if a scheduler lived to give one."""
        if self.is_gone or self._is_stopping:
            return
        self.is_gone = True
        # Ctrl-C reaches the schedulers too, and so does a SIGTERM to the whole process group.
        interrupted = self._uvicorn is not None and self._uvicorn.should_exit
        terminated = self._signalled or self._manager.gracefully_exit
        died = found is not None or not (interrupted or (terminated and not self._has_work()))
        self._kill_all_after(EXIT_TIMEOUT_S if self._uvicorn else _EXIT_WITHOUT_UVICORN_S)
        if died:
            self._engine.died(found)
            atexit.register(_exit_with_failure)
        try:
            if died:
                self._manager.dump_requests_before_crash()
            self._fail_requests(HTTPStatus(500 if died else 503))
        except Exception as error:
            self._engine.hook_failed(error)
        if self._uvicorn is not None:
            self._uvicorn.config.timeout_graceful_shutdown = 1
            self._uvicorn.should_exit = True

    def _on_sigquit(self) -> None:
        # A scheduler's own account of its death may be waiting to be read.
        self._loop.call_later(0.05, self.on_engine_gone, None)

    def _kill_all_after(self, seconds: float) -> None:
        from sglang.srt.utils import kill_process_tree

        timer = threading.Timer(seconds, kill_process_tree, [os.getpid()])
        timer.daemon = True
        timer.start()

    def _fail_requests(self, status: HTTPStatus) -> None:
        """With a plain number for the status, a stream would end with no error."""
        from sglang.srt.managers.io_struct import AbortReq

        ending = {"type": "abort", "status_code": status, "message": "The engine has stopped."}
        for rid, state in list(self._manager.rid_to_state.items()):
            if state.dispatched:
                self._manager._handle_abort_req(AbortReq(rid=rid, finished_reason=ending))

    def _take_sigterm(self, handler: Callable[[], None]) -> None:
        def on_signal() -> None:
            self._signalled = True
            handler()

        self._loop.add_signal_handler(signal.SIGTERM, on_signal)

    def _stop(self) -> None:
        self._task = self._loop.create_task(self._stop_engine())

    async def _stop_engine(self) -> None:
        """SGLang's own shutdown lets the schedulers free their memory, but waits without limit for
        requests. Without it they are killed. With several workers, their parent stops them."""
        manager, self._is_stopping = self._manager, True
        try:
            if not (self._is_shared or self.is_gone):
                with suppress(TimeoutError):
                    async with asyncio.timeout(_ABORT_TIMEOUT_S):
                        while manager.rid_to_state:  # noqa: ASYNC110 - there is no event for this
                            await asyncio.sleep(0.02)
                if not manager.rid_to_state:
                    manager.gracefully_exit = True
                    await manager.sigterm_watchdog()
            if (watchdog := manager._subprocess_watchdog) is not None:
                watchdog.stop()
        finally:
            if self._uvicorn is not None:
                self._uvicorn.should_exit = True
            elif not manager.gracefully_exit:  # else SGLang's shutdown has called it
                manager._server_stop_hook()


def _exit_with_failure() -> None:
    """uvicorn has stopped in good order, so SGLang would exit with 0."""
    write_or_drop(sys.__stderr__, "inferpulse: The engine died.\n")
    os._exit(1)


def let_workers_finish(supervisor: Any) -> None:
    """In the parent of several HTTP workers, which alone gets the SIGQUIT."""
    workers = [worker.process for worker in supervisor.processes if worker.process.is_alive()]
    for worker in workers:
        os.kill(worker.pid, signal.SIGQUIT)
    for worker in workers:
        worker.join(EXIT_TIMEOUT_S)
