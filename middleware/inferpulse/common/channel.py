"""The one way in which our processes talk: MessagePack, each message after its length, on a Unix
socket. Nothing here blocks."""

import os
import select
import socket
import struct
import threading
import weakref
from contextlib import suppress

import msgspec

from inferpulse.schema.catalogue import plain_number

_LENGTH = struct.Struct(">I")
# Python allocates this much for each read. From 128 KiB on, malloc would map new pages for it.
_READ_BYTES = 64 * 1024
_POLL_MS = 500

_open: "weakref.WeakSet[Channel]" = weakref.WeakSet()


encode = msgspec.msgpack.Encoder(enc_hook=plain_number).encode


def frame(message: object) -> bytes:
    content = encode(message)
    return _LENGTH.pack(len(content)) + content


class Channel:
    """Any thread may send, and one at a time may read. What the other end has not taken waits in
    `backlog`, which the sender must keep within its own limit."""

    def __init__(self, connection: socket.socket) -> None:
        self.backlog = bytearray()
        self.bytes_queued = self.bytes_read = 0
        # The other end has gone, and all that it sent has been read.
        self.is_closed = False
        # Nothing more can be sent.
        self.is_broken = False
        self._socket = connection
        self._unread = bytearray()
        self._lock = threading.Lock()
        self._is_flushing = False
        connection.setblocking(False)
        _open.add(self)

    @classmethod
    def connect(cls, address: str) -> "Channel":
        """Raises `OSError`, also if another user listens there."""
        channel = cls(socket.socket(socket.AF_UNIX))
        try:
            channel._socket.connect(address)
            _check_user(channel._socket)
        except OSError:
            channel.close()
            raise
        return channel

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object) -> None:
        self.send_frame(frame(message))

    def send_frame(self, data: bytes) -> None:
        with self._lock:
            if self.is_broken:
                return
            self.backlog += data
            self.bytes_queued += len(data)
            self._write()
            if self.backlog and not self._is_flushing:
                with suppress(RuntimeError):  # no thread can be started; the next send tries again
                    threading.Thread(
                        target=self._flush, name="inferpulse-send", daemon=True
                    ).start()
                    self._is_flushing = True

    def read(self) -> list[bytes]:
        """Some of the messages that have arrived whole, still encoded."""
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        self.is_closed |= not data
        self.bytes_read += len(data)
        unread, messages, start = self._unread, [], 0
        unread += data
        while len(unread) - start >= _LENGTH.size:
            end = start + _LENGTH.size + _LENGTH.unpack_from(unread, start)[0]
            if end > len(unread):
                break
            messages.append(bytes(unread[start + _LENGTH.size : end]))
            start = end
        del unread[:start]
        return messages

    def close(self) -> None:
        with self._lock:
            self.is_closed = self.is_broken = True
            self.backlog.clear()
            self._socket.close()

    def _write(self) -> None:
        try:
            del self.backlog[: self._socket.send(self.backlog, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self.is_broken = True
            self.backlog.clear()

    def _flush(self) -> None:
        poller = select.poll()
        while True:
            with self._lock:
                if self.backlog:
                    self._write()
                if not self.backlog:
                    self._is_flushing = False
                    return
                poller.register(self._socket, select.POLLOUT)
            poller.poll(_POLL_MS)


def listen(address: str) -> socket.socket:
    """At a path, or after a NUL at an abstract name. Raises `OSError`."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(address)
        listener.listen(1024)
    except OSError:
        listener.close()
        raise
    listener.setblocking(False)
    return listener


def accept(listener: socket.socket) -> list[Channel]:
    """The connections that wait, less those of other users."""
    channels = []
    with suppress(BlockingIOError):
        while True:
            connection, _ = listener.accept()
            try:
                _check_user(connection)
            except OSError:
                connection.close()
            else:
                channels.append(Channel(connection))
    return channels


def _check_user(connection: socket.socket) -> None:
    """Any local process can reach an abstract name. Only Linux has those, and this option."""
    if hasattr(socket, "SO_PEERCRED"):
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iIi", credentials)[1] != os.geteuid():
            raise PermissionError("the other end belongs to another user")


def _close_in_child() -> None:
    """A forked child that kept a socket open would hide its parent's death from the other end."""
    for channel in list(_open):
        channel._lock = threading.Lock()
        channel.close()


os.register_at_fork(after_in_child=_close_in_child)
