"""Starts the server on `admin_port` beside an engine, replaces it if it dies, and stops it.

This runs in the process that starts the engine's schedulers. The server is not a scheduler's child,
since an engine kills those with the scheduler.
"""

import atexit
import logging
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Literal

from inferpulse.common.channel import Channel
from inferpulse.common.processes import child_environment
from inferpulse.engines.detached.events import start_run

# The server's exit code for a bad setting, which a second try would not mend.
BAD_SETTING = 78
# For the server to save its history and any incident.
EXIT_TIMEOUT_S = 8.0
_MAX_RESTART_DELAY_S = 60.0

_running: list["AdminProcess"] = []


class AdminProcess:
    def __init__(self, schedulers: int | None) -> None:
        """Call it before that many schedulers are started. With no number, tell it `started`."""
        self._schedulers = schedulers
        start_run(alone=True)
        self._environment = child_environment()
        self._pid, self._has_started = os.getpid(), False
        self._is_closing = threading.Event()
        self._start()
        self._watcher = threading.Thread(target=self._watch, name="inferpulse-admin", daemon=True)
        self._watcher.start()
        _running.append(self)
        atexit.register(self.close)

    def tell(self, news: Literal["started", "stopping", "died", "front_end_died"]) -> None:
        """All but the first say why the schedulers are about to be ended, perhaps by a kill."""
        self._has_started |= news == "started"
        self._channel.send(news)

    def close(self) -> None:
        """Blocks until the server has saved what it has."""
        if os.getpid() != self._pid:
            return
        if not self._is_closing.is_set():
            self._is_closing.set()
            self._channel.send("exit")
        self._watcher.join(EXIT_TIMEOUT_S)

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        if self._has_started:
            self.tell("started")
        with theirs:
            self._child = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    f"{__package__}.admin_server",
                    str(self._schedulers or 0),
                ],
                stdin=theirs.fileno(),
                env=self._environment,
                start_new_session=True,  # so that it records a kill of the engine's whole group
            )

    def _watch(self) -> None:
        delay = 0.5
        while (code := self._child.wait()) not in (0, BAD_SETTING):
            if self._is_closing.wait(delay):
                break
            logging.getLogger("inferpulse").warning(
                "the server on admin_port ended with code %s, and is replaced", code
            )
            self._channel.close()
            delay = min(delay * 2, _MAX_RESTART_DELAY_S)
            with suppress(OSError):
                self._start()


def close_all() -> None:
    """For a process that turns out to have the middleware after all."""
    while _running:
        _running.pop().close()
