"""How an out-of-memory error in a worker or the engine core is learnt of.

vLLM logs every error that it catches, but passes on only some: as text, and in a step only from
one rank. So the log's records are read, which also costs a step nothing. A diagnosis goes to the
engine core on a socket of its own, since the core's loop may be waiting for the rank that failed.
"""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from inferpulse.common.diagnosis import diagnose_request_error
from inferpulse.engines import Diagnosis

# The socket's name and a secret: any local process can reach an abstract socket.
ADDRESS_VARIABLE = "_INFERPULSE_MEMORY_ERRORS"
# Errors this close together are one: every rank may fail, and the engine may die of it.
MERGE_S = 1.0
_MAX_MESSAGE_BYTES = 4096
_MAX_MESSAGES = 256
_SEEN = "_inferpulse_seen"


def watch_log(on_error: Callable[[str, Exception], None]) -> None:
    """Not with a handler, which vLLM's configuration of logging would remove."""
    make_record = logging.getLogRecordFactory()

    def make_and_read(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        try:
            if record.exc_info and (error := record.exc_info[1]) is not None:
                _send(error)
        except Exception as failure:
            on_error("LogRecord", failure)
        return record

    logging.setLogRecordFactory(make_and_read)


def mark_reported(error: BaseException) -> None:
    """So that logging it again does not count it again."""
    vars(error)[_SEEN] = True


def _send(error: BaseException) -> None:
    name, _, secret = os.environ.get(ADDRESS_VARIABLE, "").partition(":")
    if not name or _SEEN in vars(error):
        return
    # The engine also logs what it survives, such as an error that quotes a client's grammar.
    if (found := diagnose_request_error(error)).cause != "out_of_memory":
        return
    mark_reported(error)
    # A full socket already holds the news, and a closed one has no reader.
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        message = secret.encode() + msgspec.json.encode(found)
        sender.sendto(message, socket.MSG_DONTWAIT, f"\0{name}")


class MemoryErrorInbox:
    """The engine core's end."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._secret = b""

    def open(self, *_: Any, **__: Any) -> None:
        """Before the workers start, which inherit the address."""
        name, secret = f"inferpulse-{secrets.token_hex(8)}", secrets.token_hex(16)
        receiver = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        receiver.bind(f"\0{name}")
        self._socket, self._secret = receiver, secret.encode()
        os.environ[ADDRESS_VARIABLE] = f"{name}:{secret}"

    def take(self) -> Diagnosis | None:
        """Empties it without blocking. The first error is the cause of the rest."""
        messages: list[bytes] = []
        with suppress(BlockingIOError):
            while self._socket is not None and len(messages) < _MAX_MESSAGES:
                messages.append(self._socket.recv(_MAX_MESSAGE_BYTES, socket.MSG_DONTWAIT))
        for message in messages:
            if message.startswith(self._secret):
                return msgspec.json.decode(message.removeprefix(self._secret), type=Diagnosis)
        return None

    def listen(self, report: Callable[[Diagnosis], None]) -> None:
        """From now on, `report` gets on another thread whatever nobody takes within `MERGE_S`."""

        def run(receiver: socket.socket) -> None:
            while True:
                receiver.recv(1, socket.MSG_PEEK)
                time.sleep(MERGE_S)
                if (found := self.take()) is not None:
                    report(found)

        if self._socket is not None:
            self.take()  # what start-up survived says nothing of the engine now
            name = "inferpulse-memory-errors"
            threading.Thread(target=run, args=[self._socket], name=name, daemon=True).start()
