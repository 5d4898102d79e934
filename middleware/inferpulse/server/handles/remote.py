"""A process's connection to a server whose handles it has been given."""

import os
import secrets
import threading
import time
from pathlib import Path

from inferpulse.common.channel import Channel, frame
from inferpulse.schema.facts import Reported
from inferpulse.server.handles.protocol import (
    SOCKET_NAME,
    CancelledFlags,
    Connected,
    Message,
    share_numbers,
)

# What the server has not read waits here. Past this, reports are dropped.
MAX_BACKLOG_BYTES = 4 * 1024 * 1024
# How long a sequence's last report waits for a backlog, since the process may exit next.
LAST_REPORT_WAIT_S = 0.1
_MAX_SERVERS = 256


class Connection:
    def __init__(self, folder: str) -> None:
        self._lock = threading.Lock()
        # The requests of which a report has been dropped, since the backlog was last empty.
        self._incomplete: set[str] = set()
        self._channel: Channel | None = None
        try:
            self._flags = CancelledFlags(Path(folder), create=False)
            channel = Channel.connect(str(Path(folder, SOCKET_NAME)))
            # By this the server knows, when the answer comes, whether reports still wait here.
            counter = f"queued-{secrets.token_hex(8)}"
            self._queued_bytes = share_numbers(Path(folder, counter), 1, create=True)
        except (OSError, ValueError):
            return  # the server may be on another host, and still wait for its answer
        self._channel = channel
        self._queue(channel, Connected(counter))

    def is_cancelled(self, number: int) -> bool:
        """Also if the server has gone."""
        return self._channel is not None and (self._channel.is_broken or self._flags.is_set(number))

    def send(self, request_id: str, message: Message, *, is_last: bool) -> None:
        if (channel := self._channel) is None:
            return
        with self._lock:
            if not channel.backlog:
                self._incomplete.clear()
            if len(channel.backlog) < MAX_BACKLOG_BYTES:
                self._queue(channel, message)
            elif request_id not in self._incomplete:
                self._incomplete.add(request_id)
                self._queue(channel, Reported(time.monotonic(), request_id, "reports_lost", ()))
        deadline = time.monotonic() + is_last * LAST_REPORT_WAIT_S
        while 0 < len(channel.backlog) < MAX_BACKLOG_BYTES and time.monotonic() < deadline:
            time.sleep(0.001)

    def _queue(self, channel: Channel, message: Message) -> None:
        data = frame(message)
        self._queued_bytes[0] += len(data)
        channel.send_frame(data)


_connections: dict[str, Connection] = {}
# A child shares its parent's sockets, on which their reports would be mixed up.
os.register_at_fork(after_in_child=_connections.clear)


def connection_to(folder: str) -> Connection:
    if (connection := _connections.get(folder)) is None:
        if len(_connections) >= _MAX_SERVERS:
            _connections.pop(next(iter(_connections)), None)
        connection = _connections.setdefault(folder, Connection(folder))
    return connection
