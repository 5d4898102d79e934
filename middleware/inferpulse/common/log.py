"""Writes our log records on a thread of their own.

A handler can block, as one does that writes to a full pipe. So no handler runs on the event loop,
in an engine's step or under a lock of ours.
"""

import atexit
import logging
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Protocol

from inferpulse.common.streams import is_full

logger = logging.getLogger("inferpulse")

MAX_WAITING_RECORDS = 1000
EXIT_WAIT_S = 1.0
FULL_STREAM_POLL_S = 0.1


class Logger(Protocol):
    def write(self, level: int, message: str) -> None: ...


class Log:
    def __init__(self) -> None:
        self._waiting: deque[logging.LogRecord] = deque()
        self._dropped = 0
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def write(self, level: int, message: str) -> None:
        if not logger.isEnabledFor(level):
            return
        record = _make_record(level, message)
        with self._lock:
            if len(self._waiting) >= MAX_WAITING_RECORDS:
                self._dropped += 1
                return
            self._waiting.append(record)
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="inferpulse-log", daemon=True)
                with suppress(RuntimeError):  # no thread can be started; the next write tries again
                    thread.start()
                    self._thread = thread
                    atexit.register(thread.join, EXIT_WAIT_S)

    def flush(self, timeout: float) -> None:
        """Blocks until the waiting records are written, for at most `timeout`."""
        if (thread := self._thread) is not None:
            thread.join(timeout)

    def _run(self) -> None:
        while (record := self._take()) is not None:
            # A handler that blocks holds its lock, and Python waits for that lock when it exits.
            while any(is_full(getattr(handler, "stream", None)) for handler in _handlers()):
                time.sleep(FULL_STREAM_POLL_S)
            with suppress(Exception):  # from the app's handler, and there is nowhere to log it
                logger.handle(record)

    def _take(self) -> logging.LogRecord | None:
        with self._lock:
            if self._waiting:
                return self._waiting.popleft()
            if dropped := self._dropped:
                self._dropped = 0
                message = f"{dropped} log records were dropped while a log handler was blocked"
                return _make_record(logging.WARNING, message)
            self._thread = None
            atexit.unregister(threading.current_thread().join)
            return None


def _handlers() -> list[logging.Handler | None]:
    """Those that our records reach."""
    found: list[logging.Handler | None] = []
    current: logging.Logger | None = logger
    while current is not None:
        found += current.handlers
        current = current.parent if current.propagate else None
    return found or [logging.lastResort]


def _make_record(level: int, message: str) -> logging.LogRecord:
    return logger.makeRecord(logger.name, level, __file__, 0, "inferpulse: %s", (message,), None)
