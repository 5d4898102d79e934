"""The recorder's use of the disk, and telling the operator when that fails."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from inferpulse.common.notices import Notices
from inferpulse.common.state_dir import open_state_dir
from inferpulse.companion.events.exporter_health import ExporterHealth
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.database import FILE_ERRORS, DamagedFile
from inferpulse.companion.store.history.backlog import Backlog
from inferpulse.companion.store.history.folder import FOLDER, REFUSED, SERVED, HistoryFolder
from inferpulse.companion.store.history.migration import migrate
from inferpulse.companion.store.history.recovery import record_unclean_stops
from inferpulse.companion.store.history.runs import RunFile, find_runs
from inferpulse.companion.store.history.writer import Writer
from inferpulse.companion.store.incident_files import IncidentFolder
from inferpulse.companion.store.query.reader import Reader, Tables
from inferpulse.companion.store.query.requests import find_all
from inferpulse.config import Config

NAME = "history"
_RECOVERY_RETRY_S = 5.0


class Output:
    """Its methods are for the recorder's thread. They block, and raise no error of a file's."""

    def __init__(
        self,
        config: Config,
        node: NodeIdentity,
        run_file: RunFile,
        notices: Notices,
        health: ExporterHealth,
        on_late_incident: Callable[[list[Path]], None],
    ) -> None:
        self.run_file = run_file
        # Set once earlier runs have been looked at, and the incidents that came of that.
        self.recovered = threading.Event()
        self.unclean_stops: list[Path] = []
        # Readers add to it, from any thread.
        self.found_damaged: deque[DamagedFile] = deque(maxlen=64)
        self._config = config
        self._node = node
        self._notices = notices
        self._health = health
        self._on_late_incident = on_late_incident
        self._writer: Writer | None = None
        self._recover_at: float | None = 0.0
        self._migration: threading.Thread | None = None
        self._is_closed = threading.Event()

    @property
    def is_failing(self) -> bool:
        """Any thread may ask."""
        return not self._health.working.get(NAME, True)

    def recover(self) -> None:
        """Announces this run, and records those that ended without stopping."""
        if self._recover_at is None or time.monotonic() < self._recover_at:
            return
        self._recover_at = time.monotonic() + _RECOVERY_RETRY_S
        try:
            writer = self._open()
            writer.announce()
            folder = writer.folder
            written = record_unclean_stops(
                folder, IncidentFolder(folder.path.parent), self._node.id
            )
            if not self.recovered.is_set():
                self.unclean_stops = written
            elif written:
                self._on_late_incident(written)
            if self._migration is None:
                arguments = folder, self._is_closed, self.found_damaged.append
                self._migration = threading.Thread(None, migrate, "inferpulse-migration", arguments)
                self._migration.daemon = True
                self._migration.start()
            # One on another machine is known to have ended only after a time.
            if all(found.is_locked for found in find_runs(folder)):
                self._recover_at = None
        except FILE_ERRORS as error:
            self.failed(error)
        finally:
            self.recovered.set()

    def write(self, backlog: Backlog) -> None:
        try:
            writer = self._open()
            writer.announce()
            self.run_file.update(node_id=self._node.id)
            while self.found_damaged:
                writer.set_aside_unless_in_use(self.found_damaged.popleft())
            has_news = not backlog.is_empty
            beside_rows = backlog.events, backlog.totals, backlog.notes
            writer.write(SERVED, backlog.served, backlog.in_flight, *beside_rows)
            if backlog.refused:
                writer.write(REFUSED, backlog.refused, {}, [], [])
            if has_news:
                self._succeeded()
        except FILE_ERRORS as error:
            self.failed(error)
        with suppress(OSError):
            self.run_file.update(is_behind=self.is_failing)
        if self._writer is not None and self._writer.set_aside:
            self._report_damage(self._writer.set_aside)

    def close(self) -> None:
        self._is_closed.set()
        with suppress(*FILE_ERRORS):
            if self._writer is not None:
                self._writer.close()
        with suppress(OSError):
            self.run_file.remove()

    def find_saved(self, ids: list[str]) -> set[str]:
        """Of those requests, the ones that have a row with an outcome."""
        try:
            found = find_all(Reader([*map(Tables, self._open().folder.segments())]), ids)
        except FILE_ERRORS:
            return set()
        return {one.id for one in found if one.outcome is not None}

    def failed(self, why: object) -> None:
        where = "" if self._writer is None else f" in {self._writer.folder.path}"
        message = f"history cannot be written{where}: {why}. Serving goes on, and it is retried"
        self._notices.warn(NAME, message, "export")
        self._health.failed(NAME, None)

    def _succeeded(self) -> None:
        # It is listed among the exporters only once it has failed.
        if NAME in self._health.working:
            self._notices.clear(NAME, "export")
            self._health.succeeded(NAME)

    def _report_damage(self, set_aside: list[str]) -> None:
        self._notices.clear("history_damaged", "export")
        self._notices.warn("history_damaged", "; ".join(set_aside), "export")
        set_aside.clear()

    def _open(self) -> Writer:
        if self._writer is None:
            folder = HistoryFolder(Path(open_state_dir(self._config.state_dir), FOLDER))
            self._writer = Writer(folder, self.run_file)
        return self._writer


def describe_history(enabled: bool, exporters: Mapping[str, bool]) -> dict[str, bool | None]:
    """For `/pulse/state`."""
    return {"enabled": enabled, "working": exporters.get(NAME, True) if enabled else None}
