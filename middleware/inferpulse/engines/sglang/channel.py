"""How reports travel from each scheduler to each HTTP worker: on Unix sockets of our own.

SGLang's own outputs cannot carry them, since it sends none while a request waits or prefills.
A scheduler listens under the run's id and the first free number, so a worker finds them all.
"""

import hashlib
import itertools
import os
import socket
import struct
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from inferpulse.engines.startup import StartupEvent

# A tuple that begins with its name.
SchedulerReport = tuple[Any, ...]

PROTOCOL = 2
CONNECT_TIMEOUT_S = 10.0
# What a worker has not read waits in the scheduler. Past this, it is lost.
MAX_BACKLOG_BYTES = 8 * 1024 * 1024
MAX_LABELS = 4096
# Longer messages are split. The kernel takes none that is larger than the socket's buffer.
_SPLIT_BYTES = 64 * 1024
_BUFFER_BYTES = 1024 * 1024
_MAX_LABEL_BYTES = 4096


class Hello(msgspec.Struct):
    """A scheduler's first message."""

    protocol: int = PROTOCOL
    missing: list[str] = []
    startup: list[StartupEvent] = []
    # As in `CUDA_VISIBLE_DEVICES`; `None` if it does not run on such a GPU.
    device: str | None = None
    # One rank of each data-parallel group does.
    reports_steps: bool = False
    page_size: int = 1
    kv_tokens: int = 0
    batch_slots: int = 0
    step_tokens: int = 0


def request_digest(worker: str | None, rid: str) -> bytes:
    """A client can choose the `rid`, of any length, and two workers can have the same one."""
    text = f"{worker or ''} {rid}".encode(errors="surrogatepass")
    return hashlib.blake2b(text, digest_size=12).digest()


def _addresses() -> Iterator[str]:
    run = hashlib.blake2b(os.environ["SGLANG_RUN_ID"].encode(), digest_size=12).hexdigest()
    return (f"\0inferpulse-sglang-{run}-{number}" for number in itertools.count())


def _is_own_user(connection: socket.socket) -> bool:
    """Any local process can reach an abstract socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iIi", credentials)[1] == os.geteuid())


class _Subscriber:
    def __init__(self, connection: socket.socket, number: int) -> None:
        self.connection = connection
        # Of the next message. A worker that sees one skipped knows that it has lost reports.
        self.number = number
        self.backlog: deque[bytes] = deque()
        self.backlog_bytes = 0


class Publisher:
    """A scheduler's end. Sending never blocks."""

    def __init__(self, hello: Hello, has_requests: Callable[[], bool]) -> None:
        # Set when a worker has joined or has lost reports. The caller clears it.
        self.needs_snapshot = False
        self.has_backlog = False
        self._hello = hello
        self._has_requests = has_requests
        self._encode = msgspec.msgpack.Encoder().encode
        self._lock = threading.Lock()
        self._subscribers: list[_Subscriber] = []
        self._labels: OrderedDict[bytes, Any] = OrderedDict()

    def listen(self) -> None:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        for address in itertools.islice(_addresses(), 1024):
            with suppress(OSError):
                listener.bind(address)
                break
        listener.listen()
        name = "inferpulse-listener"
        threading.Thread(target=self._accept, args=[listener], name=name, daemon=True).start()

    def send(self, reports: list[SchedulerReport]) -> None:
        parts = self._split(reports) if reports else []
        with self._lock:
            self.has_backlog = False
            for subscriber in self._subscribers.copy():
                for part in parts:
                    self._add(subscriber, part)
                self._write(subscriber)

    def take_label(self, digest: bytes) -> Any:
        """A worker sends it before the request, so that the other workers can name that."""
        for subscriber in self._subscribers.copy():
            with suppress(OSError):
                while message := subscriber.connection.recv(_MAX_LABEL_BYTES):
                    key, label = msgspec.msgpack.decode(message)
                    self._labels[key] = label
                    if len(self._labels) > MAX_LABELS:
                        self._labels.popitem(last=False)
        return self._labels.pop(digest, None)

    def _split(self, reports: list[SchedulerReport]) -> list[bytes]:
        encoded, half = self._encode(reports), len(reports) // 2
        if len(encoded) <= _SPLIT_BYTES or not half:
            return [encoded]
        return self._split(reports[:half]) + self._split(reports[half:])

    def _add(self, subscriber: _Subscriber, part: bytes) -> None:
        if subscriber.backlog_bytes < MAX_BACKLOG_BYTES:
            message = subscriber.number.to_bytes(8) + part
            subscriber.backlog.append(message)
            subscriber.backlog_bytes += len(message)
        else:
            self.needs_snapshot = True
        subscriber.number += 1

    def _write(self, subscriber: _Subscriber) -> None:
        while subscriber.backlog:
            try:
                subscriber.connection.send(subscriber.backlog[0], socket.MSG_NOSIGNAL)
            except BlockingIOError:
                self.has_backlog = True
                return
            except ConnectionError:
                self._subscribers.remove(subscriber)
                subscriber.connection.close()
                return
            except OSError:  # too large, or the kernel has no memory for it
                pass
            subscriber.backlog_bytes -= len(subscriber.backlog.popleft())

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            while True:
                connection, _ = listener.accept()
                with suppress(OSError):
                    self._greet(connection)

    def _greet(self, connection: socket.socket) -> None:
        if not _is_own_user(connection):
            return connection.close()
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        with self._lock:
            connection.send(msgspec.msgpack.encode(self._hello), socket.MSG_NOSIGNAL)
            self._subscribers.append(_Subscriber(connection, int(self._has_requests())))
            self.needs_snapshot = True
        return None


class Subscription:
    """An HTTP worker's end, to one scheduler."""

    def __init__(self, connection: socket.socket) -> None:
        """Blocks until the scheduler has answered."""
        self.connection = connection
        self.is_closed = False
        self._buffer = memoryview(bytearray(2 * _BUFFER_BYTES))
        self._expected = 0
        size = connection.recv_into(self._buffer)
        self.hello = msgspec.msgpack.decode(self._buffer[:size], type=Hello)
        connection.setblocking(False)

    def read(self) -> list[Any] | None:
        """The next message's reports, or `None` if there is none now."""
        try:
            size = self.connection.recv_into(self._buffer)
        except BlockingIOError:
            return None
        except ConnectionResetError:  # it died with a label unread; its last reports still follow
            return []
        if not size:
            self.is_closed = True
            return None
        number = int.from_bytes(self._buffer[:8])
        reports: list[Any] = msgspec.msgpack.decode(self._buffer[8:size])
        is_next, self._expected = number == self._expected, number + 1
        return reports if is_next else [("lost",), *reports]

    def send_label(self, digest: bytes, label: tuple[Any, ...]) -> None:
        """If it cannot be sent, the other workers see a request with no name."""
        with suppress(OSError):
            self.connection.send(msgspec.msgpack.encode((digest, label)), socket.MSG_NOSIGNAL)


def subscribe() -> list[Subscription]:
    """To every scheduler on this host that has the plugin. Blocks."""
    found = []
    for address in _addresses():
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.settimeout(CONNECT_TIMEOUT_S)
        if connection.connect_ex(address) or not _is_own_user(connection):
            connection.close()
            break
        found.append(Subscription(connection))
    return found
