"""All that leaves the process by itself: the journal, the console line and OTLP."""

import atexit
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from inferpulse.config import Config
from inferpulse.events.bus import Bus
from inferpulse.events.clock import PeriodicThread, Timer
from inferpulse.events.exporter_health import ExporterHealth
from inferpulse.export.console import Console, Fields
from inferpulse.export.destinations import SIGNALS, find_destination
from inferpulse.export.sources import Sources
from inferpulse.storage.journal import Journal

if TYPE_CHECKING:
    from inferpulse.export.otlp.exporter import OtlpExport


class Exports:
    def __init__(self, config: Config, bus: Bus, sources: Sources) -> None:
        self.health = ExporterHealth(bus)
        self.otlp: OtlpExport | None = None
        self._config = config
        self._bus = bus
        self._sources = sources
        self._journal: Journal | None = None
        self._console: Console | None = None
        self._console_timer: Timer | None = None
        self._closed = self._closes_at_exit = False
        if config.journal_dir is not None:
            self._journal = Journal(bus, self.health, config.journal_dir, config.journal_max_bytes)
            sources.requests.on_settled.append(self._journal.request_ended)

    def start_journal(self) -> None:
        if self._journal is not None:
            self._journal.start()
            self._close_at_exit()

    def open(self, describe: Callable[[], tuple[Fields, Fields]], *, serving: bool) -> None:
        """Once the app has started, since it may set up providers as it does. Imports take a
        moment, so call this off the event loop."""
        export = self._config.export
        found = {signal: where for signal in SIGNALS if (where := find_destination(export, signal))}
        if export.console and not any(where.protocol for where in found.values()):
            self._console = Console(describe)
            self._console_timer = PeriodicThread(export.export_interval, self._print)
        if found:
            from inferpulse.export.otlp.exporter import OtlpExport

            self.otlp = OtlpExport(
                self._config, self._bus, self.health, self._sources, found, serving
            )
            self._close_at_exit()

    def report(self) -> None:
        """The kinds that appear at most once a second."""
        self.health.report()
        if self.otlp is not None:
            self.otlp.report()

    def close(self, timeout: float) -> None:
        """Blocks for at most `timeout`, and at most `export_timeout`. All flush side by side."""
        self._closed = True
        deadline = time.monotonic() + min(timeout, self._config.export.export_timeout)
        last_line = threading.Thread(target=self._print, name="inferpulse-console", daemon=True)
        if self._console_timer is not None:
            self._console_timer.cancel()
            last_line.start()  # stdout may be a pipe that nobody reads
        if self._journal is not None:
            self._journal.close()
        if self.otlp is not None:
            self.otlp.close(deadline)
        if self._journal is not None:
            self._journal.join(max(deadline - time.monotonic(), 0))
        if last_line.is_alive():
            last_line.join(max(deadline - time.monotonic(), 0))

    def _close_at_exit(self) -> None:
        """For a server that sends no lifespan. By weak reference, so that a closed one is freed."""
        if not self._closes_at_exit:
            self._closes_at_exit = True
            atexit.register(_close_if_open, weakref.ref(self), os.getpid())

    def _print(self) -> None:
        try:
            if self._console is not None:
                self._console.flush()
        except Exception as error:
            self._bus.errors.note("console", error)


def _close_if_open(reference: weakref.ref[Exports], pid: int) -> None:
    exports = reference()
    if exports is not None and not exports._closed and pid == os.getpid():
        exports._console_timer = None  # no thread can be started at exit
        exports.close(math.inf)
