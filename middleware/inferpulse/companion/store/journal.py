"""Writes every event to `.jsonl` files, on a thread of its own, within a fixed size."""

import itertools
import os
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.requests.store import RequestStore
from inferpulse.companion.analysis.steps.attribution import Attribution
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.events.exporter_health import ExporterHealth
from inferpulse.companion.events.subscription import QUEUE_LIMIT, Subscription
from inferpulse.schema.catalogue import OUTCOME_KINDS
from inferpulse.schema.event import SCHEMA_VERSION, Event

NAME = "journal"
FILES = 8
BATCH_DELAY_S = 0.1
RETRY_S = 1.0


class Journal:
    def __init__(
        self,
        bus: Bus,
        health: ExporterHealth,
        store: RequestStore,
        attribution: Attribution,
        folder: Path,
        max_bytes: int,
    ) -> None:
        self._bus = bus
        self._health = health
        self._attribution = attribution
        self._files = _Files(folder, max_bytes, bus.instance)
        self._ready = threading.Event()
        self._closing = threading.Event()
        self._ended: OrderedDict[str, Record] = OrderedDict()
        self._ended_lock = threading.Lock()
        self._subscription = Subscription(NAME, self._ready.set, internal=True)
        self._thread = threading.Thread(target=self._run, name="inferpulse-journal", daemon=True)
        bus.subscribe(self._subscription)
        store.on_ending(self._keep_record)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._subscription.close()

    def join(self, timeout: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _keep_record(self, record: Record) -> None:
        """Kept so that its timeline can be written on its outcome event's line."""
        with self._ended_lock:
            self._ended[record.id] = record
            # A request has at least two events, so no more than this can be waiting.
            if len(self._ended) > QUEUE_LIMIT // 2:
                self._ended.popitem(last=False)

    def _run(self) -> None:
        try:
            while True:
                self._ready.wait()
                closing = self._closing.wait(BATCH_DELAY_S)
                self._ready.clear()
                closing |= self._closing.is_set()
                while events := self._subscription.take():
                    if not self._write(self._lines(events)):
                        return
                if closing:
                    return
        except Exception as error:
            self._bus.errors.note(NAME, error)
            self._health.failed(NAME, type(error).__name__)
        finally:
            self._files.close()

    def _lines(self, events: list[Event]) -> list[bytes]:
        ids = [event.request_id or "" for event in events if event.kind in OUTCOME_KINDS]
        with self._ended_lock:
            records = [self._ended.pop(one) for one in ids if one in self._ended]
        found = self._attribution.timelines(records, with_events=False) if records else []
        timelines = {timeline.id: timeline for timeline in found}
        lines = (
            {**asdict(event), "timeline": timelines[event.request_id]}
            if event.kind in OUTCOME_KINDS and event.request_id in timelines
            else event
            for event in events
        )
        return [msgspec.json.encode(line) + b"\n" for line in lines]

    def _write(self, lines: list[bytes]) -> bool:
        """Tries until it works or we close. Meanwhile the queue fills, and counts its losses."""
        while True:
            try:
                self._files.append(lines)
            except OSError as error:
                self._health.failed(NAME, str(error))
                if self._closing.is_set():
                    return False
                self._closing.wait(RETRY_S)
            else:
                self._health.succeeded(NAME)
                return True


class _Files:
    def __init__(self, folder: Path, max_bytes: int, instance: str) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._file_bytes = max_bytes // FILES
        self._instance = instance
        self._numbers = itertools.count(1)
        self._descriptor: int | None = None
        self._size = 0

    def append(self, lines: list[bytes]) -> None:
        """Takes the lines that were written out of the list, also when it raises."""
        while lines:
            descriptor = self._current(len(lines[0]))
            sizes = itertools.accumulate(map(len, lines), initial=self._size)
            count = max(sum(size <= self._file_bytes for size in sizes) - 1, 1)
            block = b"".join(lines[:count])
            try:
                written = 0
                while written < len(block):
                    written += os.write(descriptor, block[written:])
            except OSError:
                try:
                    os.ftruncate(descriptor, self._size)  # so that the retry follows a whole line
                except OSError:
                    self.close()
                raise
            self._size += len(block)
            del lines[:count]

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)

    def _current(self, needed: int) -> int:
        if self._descriptor is not None:
            has_room = self._size == 0 or self._size + needed <= self._file_bytes
            if has_room and os.fstat(self._descriptor).st_nlink:
                return self._descriptor
            self.close()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._delete_oldest()
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        name = f"events-v{SCHEMA_VERSION}-{stamp}-{self._instance}-{next(self._numbers):06}.jsonl"
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._descriptor, self._size = os.open(self._folder / name, flags, 0o600), 0
        return self._descriptor

    def _delete_oldest(self) -> None:
        """Delete the oldest journal files, ours or an earlier run's, until one more fits."""
        found = []
        for path in self._folder.glob("events-v*.jsonl"):
            with suppress(FileNotFoundError):
                status = path.stat()
                found.append((status.st_mtime_ns, path, status.st_size))
        total = sum(size for _, _, size in found) + self._file_bytes
        for _, path, size in sorted(found):
            if total <= self._max_bytes:
                return
            path.unlink(missing_ok=True)
            total -= size
