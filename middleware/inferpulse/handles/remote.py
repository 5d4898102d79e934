"""A process's connection to a server whose handles it has been given."""

import os
import secrets
import select
import socket
import threading
import time
from pathlib import Path

import msgspec

from inferpulse.handles.protocol import SOCKET_NAME, CancelledFlags, share_numbers

# What the server has not read waits here. Past this, reports are dropped.
MAX_BACKLOG_BYTES = 4 * 1024 * 1024
# How long a sequence's last report waits for a backlog, since the process may exit next.
LAST_REPORT_WAIT_S = 0.1
_MAX_SERVERS = 256


class Connection:
    def __init__(self, folder: str) -> None:
        self.is_closed = False
        self._lock = threading.Lock()
        self._backlog = bytearray()
        self._is_flushing = False
        # The handles of which a report has been dropped, since the backlog was last empty.
        self._incomplete: set[int] = set()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        try:
            self._flags = CancelledFlags(Path(folder), create=False)
            self._socket.connect(str(Path(folder, SOCKET_NAME)))
            # By this the server knows, when the answer comes, whether reports still wait here.
            counter = f"queued-{secrets.token_hex(8)}"
            self._queued_bytes = share_numbers(Path(folder, counter), 1, create=True)
            self._queue(f"{counter}\n".encode())
            self._write()
        except (OSError, ValueError):
            self._close()
        # A server that cannot be reached may be on another host, and still wait for its answer.
        self._was_open = not self.is_closed

    def is_cancelled(self, number: int) -> bool:
        """Also if the server has gone."""
        return self._was_open and (self.is_closed or self._flags.is_set(number))

    def send(self, number: int, name: str, values: object, at: float, *, is_last: bool) -> None:
        line = msgspec.json.encode((number, name, values, at)) + b"\n"
        with self._lock:
            if self.is_closed:
                return
            if len(self._backlog) < MAX_BACKLOG_BYTES:
                self._queue(line)
            elif number not in self._incomplete:
                self._incomplete.add(number)
                self._queue(msgspec.json.encode((number, "reports_lost", (), at)) + b"\n")
            self._write()
            if self._backlog and not self._is_flushing:
                self._is_flushing = True
                threading.Thread(target=self._flush, name="inferpulse-reports", daemon=True).start()
        deadline = time.monotonic() + is_last * LAST_REPORT_WAIT_S
        while 0 < len(self._backlog) < MAX_BACKLOG_BYTES and time.monotonic() < deadline:
            time.sleep(0.001)

    def _queue(self, line: bytes) -> None:
        self._backlog += line
        self._queued_bytes[0] += len(line)

    def _write(self) -> None:
        try:
            del self._backlog[: self._socket.send(self._backlog, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._close()

    def _flush(self) -> None:
        poller = select.poll()
        poller.register(self._socket, select.POLLOUT)
        while True:
            poller.poll(1000)
            with self._lock:
                if self._backlog:
                    self._write()
                if not self._backlog:
                    self._is_flushing = False
                    self._incomplete.clear()
                    return

    def _close(self) -> None:
        self.is_closed = True
        self._backlog.clear()
        self._socket.close()


_connections: dict[str, Connection] = {}
# A child shares its parent's sockets, on which their reports would be mixed up.
os.register_at_fork(after_in_child=_connections.clear)


def connection_to(folder: str) -> Connection:
    if (connection := _connections.get(folder)) is None:
        if len(_connections) >= _MAX_SERVERS:
            _connections.pop(next(iter(_connections)), None)
        connection = _connections.setdefault(folder, Connection(folder))
    return connection
