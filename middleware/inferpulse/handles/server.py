"""Applies the reports of handles that are in other processes. It opens with the first of them."""

import itertools
import selectors
import shutil
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from os import getpid
from typing import Any

import msgspec

from inferpulse.events.bus import Bus
from inferpulse.events.catalogue import check_emitted
from inferpulse.events.notices import Notices
from inferpulse.handles.protocol import SOCKET_NAME, Address, CancelledFlags, share_numbers
from inferpulse.node.failures import Failure, FailureReporter
from inferpulse.requests.record import Record
from inferpulse.requests.store import RequestStore
from inferpulse.requests.transitions import engine as reports
from inferpulse.workers.folder import NodeFolder

_READ_BYTES = 256 * 1024
_CLOSE_POLL_S = 0.5


@dataclass(eq=False)
class _Sender:
    """A process that has connected."""

    # The start of a line whose end has not arrived.
    unfinished: bytes = b""
    bytes_read: int = 0
    # Shared with it: one number, the bytes that it has queued so far. Its first line names that.
    bytes_queued: memoryview | None = None
    # The requests in flight that it has reported on.
    records: set[Record] = field(default_factory=set)
    # For each request whose response has ended: the bytes that had been queued by then.
    awaited: dict[Record, int] = field(default_factory=dict)

    @property
    def bytes_held(self) -> int:
        return 0 if self.bytes_queued is None else self.bytes_queued[0] - self.bytes_read


class HandleServer:
    def __init__(
        self,
        bus: Bus,
        lock: threading.RLock,
        notices: Notices,
        store: RequestStore,
        failures: FailureReporter,
    ) -> None:
        self.failures = failures
        self._bus = bus
        self._lock = lock
        self._notices = notices
        self._store = store
        self._opening = threading.Lock()
        self._folder: NodeFolder | None = None
        self._is_closed = False
        self._counter = itertools.count(1)
        # Those that are in flight and have been passed on.
        self._records: dict[int, Record] = {}
        self._numbers: dict[Record, int] = {}
        self._senders: set[_Sender] = set()

    def register_remote(self, record: Record) -> Address | None:
        """`None` if it cannot be done."""
        try:
            folder = self._open()
        except (OSError, ValueError) as error:
            message = f"reports from other processes are lost: {error}"
            self._notices.warn("handles", message, "node")
            return None
        with self._lock:
            if (number := self._numbers.get(record)) is None:
                number = next(self._counter)
                self._records[number], self._numbers[record] = record, number
                if record.abandoned:
                    self._on_abandoned(record)
                if record.outcome is not None:
                    self._on_ended(record)
        self._store.apply(record, reports.passed_on, partial(self._await_reports, record))
        return Address(str(folder.path), number, record.id, record.tenant)

    def close(self) -> None:
        self._is_closed = True
        if self._folder is not None:
            shutil.rmtree(self._folder.path, ignore_errors=True)

    def _open(self) -> NodeFolder:
        with self._opening:
            if self._folder is None:
                folder = NodeFolder(getpid(), f"handles-{self._bus.instance}")
                self._flags = CancelledFlags(folder.path, create=True)
                self._listener = socket.socket(socket.AF_UNIX)
                self._listener.bind(str(folder.path / SOCKET_NAME))
                self._listener.listen(1024)
                self._listener.setblocking(False)
                self._selector = selectors.DefaultSelector()
                self._selector.register(self._listener, selectors.EVENT_READ)
                self._store.on_abandoned(self._on_abandoned)
                self._store.on_ended(self._on_ended)
                self._folder = folder
                threading.Thread(target=self._run, name="inferpulse-handles", daemon=True).start()
            return self._folder

    def _on_abandoned(self, record: Record) -> None:
        if (number := self._numbers.get(record)) is not None:
            self._flags.set(number)

    def _on_ended(self, record: Record) -> None:
        if record.abandoned:
            self._on_abandoned(record)
        if (number := self._numbers.pop(record, None)) is not None:
            del self._records[number]
            for sender in self._senders:
                sender.records.discard(record)
                sender.awaited.pop(record, None)

    def _await_reports(self, record: Record) -> bool:
        """A worker's answer travels by another way, and can overtake its reports. Returns whether
        some that were made before now have not yet arrived."""
        self._catch_up()
        behind = [sender for sender in self._senders if sender.bytes_held > 0]
        for sender in behind:
            sender.awaited[record] = sender.bytes_read + sender.bytes_held
        return bool(behind)

    def _run(self) -> None:
        while not self._is_closed:
            if self._selector.select(_CLOSE_POLL_S):
                self._catch_up()
        with self._lock:
            for key in list(self._selector.get_map().values()):
                self._drop(key.fileobj, key.data)
            self._selector.close()
        if self._folder is not None:
            self._folder.close()

    def _catch_up(self) -> None:
        """Applies what has arrived. Nothing here blocks, and the lock keeps the order."""
        with self._lock, self._bus.errors.guard("handles"):
            if self._is_closed:
                return
            with suppress(BlockingIOError):
                while True:
                    connection, _ = self._listener.accept()
                    connection.setblocking(False)
                    self._senders.add(sender := _Sender())
                    self._selector.register(connection, selectors.EVENT_READ, sender)
            for key, _events in self._selector.select(0):
                if key.data is not None:
                    self._read(key.fileobj, key.data)

    def _read(self, connection: Any, sender: _Sender) -> None:
        try:
            data = connection.recv(_READ_BYTES)
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        if not data:
            return self._drop(connection, sender)
        sender.bytes_read += len(data)
        *lines, sender.unfinished = (sender.unfinished + data).split(b"\n")
        if lines and sender.bytes_queued is None and self._folder is not None:
            counter = self._folder.path / lines.pop(0).decode()
            sender.bytes_queued = share_numbers(counter, 1, create=False)
            counter.unlink()
        for line in lines:
            self._apply(sender, *msgspec.json.decode(line))
        return self._stop_awaiting(sender, sender.bytes_read)

    def _drop(self, connection: Any, sender: _Sender | None) -> None:
        self._selector.unregister(connection)
        connection.close()
        if sender is not None:
            self._senders.discard(sender)
            for record in list(sender.records) if sender.bytes_held > 0 else ():
                self._store.apply(record, reports.reports_lost)
            self._stop_awaiting(sender, sender.bytes_read + sender.bytes_held)

    def _stop_awaiting(self, sender: _Sender, up_to: int) -> None:
        for record in [record for record, wanted in sender.awaited.items() if wanted <= up_to]:
            sender.awaited.pop(record, None)
            if not any(record in other.awaited for other in self._senders):
                self._store.apply(record, reports.reports_arrived)

    def _apply(self, sender: _Sender, number: int, name: str, values: Any, at: float) -> None:
        if (record := self._records.get(number)) is not None:
            sender.records.add(record)
        if name == "failed":
            self.failures.request_failed(record, msgspec.convert(values, Failure))
        elif record is not None and name == "emit":
            self._store.emit(record, *check_emitted(values[0], values[1]), values[2], at)
        elif record is not None:
            self._store.apply(record, getattr(reports, name), *values, at=at)
