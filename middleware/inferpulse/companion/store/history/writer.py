"""One process's writing to the history folder: which segment, and when to begin the next."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from inferpulse.companion.store.history import database
from inferpulse.companion.store.history.database import DamagedFile
from inferpulse.companion.store.history.folder import HistoryFolder
from inferpulse.companion.store.history.retention import delete_oldest
from inferpulse.companion.store.history.rows import Row
from inferpulse.companion.store.history.runs import RunFile, find_runs
from inferpulse.companion.store.history.segment import ROW_BYTES, Segment
from inferpulse.companion.store.saved_files import FormatError
from inferpulse.schema.event import Event

# Rows are deleted a segment at a time, so this many make the steps small.
SEGMENTS = 16
MIN_SEGMENT_BYTES = 24 * 1024
MAX_SEGMENT_BYTES = 256 * 2**20
# A disk that damages every file must not be filled with them.
MAX_DAMAGED_FILES = 16
_SMALL_SEGMENT_BYTES = 2**20
_MAX_ROWS_AT_ONCE = 2048


class Writer:
    """For one thread. Its methods block, and raise one of `FILE_ERRORS`."""

    def __init__(self, folder: HistoryFolder, run_file: RunFile, max_bytes: int) -> None:
        self.folder = folder
        # What was wrong with each file that we have set aside, and where it is now.
        self.set_aside: list[str] = []
        self._run_file = run_file
        self._max_bytes = max_bytes
        self._segment: Segment | None = None
        self._segment_bytes = MIN_SEGMENT_BYTES
        self._check_room_at_size = 0

    def announce(self) -> None:
        """Tells the others that this process is alive."""
        self.folder.make()
        self._run_file.touch(self.folder)

    def write(
        self,
        ended: list[Row],
        in_flight: Mapping[str, Row],
        events: list[Event],
        totals: list[Sequence[Any]],
    ) -> bool:
        """Takes what was written out of the lists, also when it raises. Returns whether there
        was anything to write."""
        self.announce()
        has_news = bool(ended or events or totals or in_flight)
        while True:
            try:
                self._write_some(ended, in_flight, events, totals)
            except DamagedFile as damage:
                self.set_aside_unless_in_use(damage)
            except FileNotFoundError:
                if self._segment is None:
                    raise
                self._segment = None  # somebody has deleted it
            if not ended and self._segment is not None:
                return has_news

    def set_aside_unless_in_use(self, damage: DamagedFile) -> None:
        """One that another process writes is left to it."""
        with self.folder.locked():
            if self._segment is not None and self._segment.path == damage.path:
                self._segment = None
            if damage.path.name not in self._claims_of_others(only_alive=True):
                self._set_aside(damage)

    def _write_some(
        self,
        ended: list[Row],
        in_flight: Mapping[str, Row],
        events: list[Event],
        totals: list[Sequence[Any]],
    ) -> None:
        segment = self._segment or self._open_segment()
        if segment.size >= self._check_room_at_size:
            self._make_room(segment)
        room = min(self._segment_bytes - segment.size_of_ended, self._segment_bytes // 4)
        rows = ended[: min(max(room // ROW_BYTES, 8), _MAX_ROWS_AT_ONCE)]
        segment.write(rows, in_flight, events, totals)
        del ended[: len(rows)], events[:], totals[:]
        segment.measure()
        if segment.size_of_ended >= self._segment_bytes:
            self._segment = None
            segment.write((), {}, is_last=True)

    def _open_segment(self) -> Segment:
        """One that an earlier process left is filled first, so that restarts add no files."""
        with self.folder.locked():
            claims = self._claims_of_others()
            share = self._max_bytes // max(SEGMENTS, 2 * (len(claims) + 1))
            self._segment_bytes = min(max(share, MIN_SEGMENT_BYTES), MAX_SEGMENT_BYTES)
            free = (path for path in self.folder.segments() if path.name not in claims)
            path = next(filter(self._can_be_continued, free), None)
            if path is None:
                if len(self.folder.damaged()) >= MAX_DAMAGED_FILES:
                    where = f"{MAX_DAMAGED_FILES} damaged files are in {self.folder.path}"
                    raise OSError(f"{where}; check the disk, and move them away")
                path = self.folder.new_segment()
                database.create(path, small=self._segment_bytes < _SMALL_SEGMENT_BYTES)
            self._run_file.update(segment=path.name)
        self._segment = Segment(path, self._run_file.run)
        self._check_room_at_size = 0
        return self._segment

    def _can_be_continued(self, path: Path) -> bool:
        try:
            if path.stat().st_size >= self._segment_bytes * 3 // 4:
                with database.connect(path):
                    return False
            database.check_whole(path)
        except DamagedFile as damage:
            self._set_aside(damage)
        except (FormatError, PermissionError):
            pass  # a later release's, or another user's
        else:
            return True
        return False

    def _make_room(self, segment: Segment) -> None:
        """Enough for what all the writers will add before they look again."""
        with self.folder.locked():
            claims = {*self._claims_of_others(), segment.path.name}
            reserve = len(claims) * self._segment_bytes // 2
            while True:
                try:
                    delete_oldest(self.folder, self._max_bytes - reserve, claims)
                    break
                except DamagedFile as damage:
                    self._set_aside(damage)
        self._check_room_at_size = segment.size + self._segment_bytes // 4

    def _claims_of_others(self, *, only_alive: bool = False) -> set[str | None]:
        """A process that died keeps its segment until its incident is written."""
        return {
            found.run.segment
            for found in find_runs(self.folder)
            if found.run.instance != self._run_file.run.instance
            and (found.is_alive or not only_alive)
        }

    def _set_aside(self, damage: DamagedFile) -> None:
        with suppress(FileNotFoundError):
            target = self.folder.set_aside(damage.path)
            self.set_aside.append(f"{damage}. It is set aside as {target.name}")
