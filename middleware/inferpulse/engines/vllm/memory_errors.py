"""How an out-of-memory error in a worker or the engine core is learnt of.

vLLM logs every error that it catches, but passes on only some: as text, and in a step only from
one rank. So the log's records are read, which also costs a step nothing. A diagnosis goes to the
engine core on a channel of its own, since the core's loop may be waiting for the rank that failed.
"""

import logging
import os
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import msgspec

from inferpulse.common.channel import Channel, accept, listen
from inferpulse.common.diagnosis import diagnose_request_error
from inferpulse.engines import Diagnosis

ADDRESS_VARIABLE = "_INFERPULSE_MEMORY_ERRORS"
# Errors this close together are one: every rank may fail, and the engine may die of it.
MERGE_S = 1.0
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
    if not (name := os.environ.get(ADDRESS_VARIABLE)) or _SEEN in vars(error):
        return
    # The engine also logs what it survives, such as an error that quotes a client's grammar.
    if (found := diagnose_request_error(error)).cause != "out_of_memory":
        return
    mark_reported(error)
    # A full socket already holds the news, and a closed one has no reader.
    with suppress(OSError), closing(Channel.connect(f"\0{name}")) as channel:
        channel.send(found)


class MemoryErrorInbox:
    """The engine core's end."""

    def __init__(self) -> None:
        self._listener: socket.socket | None = None
        self._channels: list[Channel] = []
        self._lock = threading.Lock()

    def open(self, *_: Any, **__: Any) -> None:
        """Before the workers start, which inherit the address."""
        name = f"inferpulse-{secrets.token_hex(8)}"
        self._listener, os.environ[ADDRESS_VARIABLE] = listen(f"\0{name}"), name

    def take(self) -> Diagnosis | None:
        """Empties it without blocking. The first error is the cause of the rest."""
        with self._lock:
            channels = self._channels + (accept(self._listener) if self._listener else [])
            messages, self._channels = list[bytes](), []
            for channel in channels:
                messages += (arrived := channel.read())
                if arrived or channel.is_closed:
                    channel.close()
                else:  # it has only just connected
                    self._channels.append(channel)
        return msgspec.msgpack.decode(messages[0], type=Diagnosis) if messages else None

    def listen(self, report: Callable[[Diagnosis], None]) -> None:
        """From now on, `report` gets on another thread whatever nobody takes within `MERGE_S`."""

        def run(listener: socket.socket) -> None:
            poller = select.poll()
            poller.register(listener, select.POLLIN)
            while True:
                poller.poll(0 if self._channels else None)
                time.sleep(MERGE_S)
                if (found := self.take()) is not None:
                    report(found)

        if self._listener is not None:
            self.take()  # what start-up survived says nothing of the engine now
            name = "inferpulse-memory-errors"
            threading.Thread(target=run, args=[self._listener], name=name, daemon=True).start()
