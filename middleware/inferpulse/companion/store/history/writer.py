"""One process's writing to the history folder: which segments, and when to begin the next."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from inferpulse.companion.store import database
from inferpulse.companion.store.database import DamagedFile
from inferpulse.companion.store.history import retention
from inferpulse.companion.store.history.folder import REFUSED, SERVED, HistoryFolder
from inferpulse.companion.store.history.runs import FoundRun, RunFile, find_runs
from inferpulse.companion.store.history.segment import ROW_BYTES, Segment
from inferpulse.companion.store.rows import EventRow, Row, Total
from inferpulse.companion.store.run_notes import Note
from inferpulse.companion.store.saved_files import FormatError

# Rows are deleted a segment at a time, so this many make the steps small.
SEGMENTS = {SERVED: 16, REFUSED: 32}
MIN_SEGMENT_BYTES = 64 * 1024
MAX_SEGMENT_BYTES = 512 * 2**20
# A disk that damages every file must not be filled with them.
MAX_DAMAGED_FILES = 16
_MAX_ROWS_AT_ONCE = 2048


class Writer:
    """For one thread. Its methods block, and raise one of `FILE_ERRORS`."""

    def __init__(self, folder: HistoryFolder, run_file: RunFile) -> None:
        self.folder = folder
        # What was wrong with each file that we have set aside, and where it is now.
        self.set_aside: list[str] = []
        self._run_file = run_file
        self._max_bytes = run_file.run.max_bytes or 0
        # By kind.
        self._segments: dict[str, Segment] = {}
        self._setup: Note | None = None

    def announce(self) -> None:
        """Tells the others that this process is alive."""
        self.folder.make()
        self._run_file.touch(self.folder)

    def write(
        self,
        kind: str,
        ended: list[Row],
        in_flight: Mapping[str, Row],
        events: list[EventRow],
        totals: list[Total],
        notes: list[Note] | None = None,
    ) -> None:
        """Takes what was written out of the lists, also when it raises."""
        while True:
            try:
                self._write_some(kind, ended, in_flight, events, totals, notes or [])
            except DamagedFile as damage:
                self.set_aside_unless_in_use(damage)
            except FileNotFoundError:
                if self._segments.pop(kind, None) is None:  # or else somebody has deleted it
                    raise
            if not ended and kind in self._segments:
                return

    def close(self) -> None:
        with self.folder.locked():
            for segment in self._segments.values():
                retention.mark_newest(self.folder, segment.path, self._run_file.run)

    def set_aside_unless_in_use(self, damage: DamagedFile) -> None:
        """One that another process writes is left to it."""
        with self.folder.locked():
            if not any(
                damage.path.name in one.run.segments for one in self._others() if one.is_alive
            ):
                self._set_aside(damage)

    def _write_some(
        self,
        kind: str,
        ended: list[Row],
        in_flight: Mapping[str, Row],
        events: list[EventRow],
        totals: list[Total],
        notes: list[Note],
    ) -> None:
        segment = self._segments.get(kind) or self._open_segment(kind)
        if segment.size >= segment.check_room_at:
            self._make_room()
            segment.check_room_at = segment.size + segment.full_bytes // 4
        room = min(segment.room, segment.full_bytes // 4)
        rows = ended[: min(max(room // ROW_BYTES, 8), _MAX_ROWS_AT_ONCE)]
        # Each file has the run's setup, since the one before it will be deleted first.
        carried = [self._setup] if self._setup and segment.setup is None and kind == SERVED else []
        segment.write(rows, in_flight, events, totals, written := carried + notes)
        for note in (note for note in written if note.kind == "setup"):
            segment.setup = self._setup = note
        del ended[: len(rows)], events[:], totals[:], notes[:]
        segment.measure()
        if segment.room <= 0:
            segment.finish()
            del self._segments[kind]
            with self.folder.locked():
                retention.mark_newest(self.folder, segment.path, self._run_file.run)

    def _open_segment(self, kind: str) -> Segment:
        """One that an earlier process left is filled first, so that restarts add no files."""
        with self.folder.locked():
            # A process that died keeps its segments until its incident is written.
            others = self._others()
            claims = {name for found in others for name in found.run.segments}
            share = self._max_bytes // SEGMENTS[kind] * 8 // max(len(others) + 1, 8)
            full_bytes = min(max(share, MIN_SEGMENT_BYTES), MAX_SEGMENT_BYTES)
            free = (path for path in self.folder.segments(kind) if path.name not in claims)
            path = next((one for one in free if self._has_room(one, full_bytes * 3 // 4)), None)
            if path is None:
                if len(self.folder.damaged()) >= MAX_DAMAGED_FILES:
                    where = f"{MAX_DAMAGED_FILES} damaged files are in {self.folder.path}"
                    raise OSError(f"{where}; check the disk, and move them away")
                database.create(path := self.folder.new_segment(kind), full_bytes)
            self._run_file.update(**{"segment" if kind == SERVED else "refused_segment": path.name})
            retention.mark_newest(self.folder, path, self._run_file.run)
        self._segments[kind] = segment = Segment(path, full_bytes)
        return segment

    def _has_room(self, path: Path, full_bytes: int) -> bool:
        try:
            with database.connect(path) as db:
                if path.stat().st_size >= full_bytes or database.version_of(db) < database.VERSION:
                    return False
                database.check_whole(db)
            with database.connect(path, write=True) as db:  # raises if it is read-only
                return not database.number(db, "SELECT counted_bytes FROM file")
        except DamagedFile as damage:
            self._set_aside(damage)
        except (FormatError, PermissionError):
            pass  # a later release's, or another user's
        return False

    def _make_room(self) -> None:
        with self.folder.locked():
            # What each writer will add before it looks again.
            growth = {kind: one.full_bytes // 2 for kind, one in self._segments.items()}
            while True:
                try:
                    return retention.delete_oldest(self.folder, self._run_file.run, growth)
                except DamagedFile as damage:
                    self._set_aside(damage)

    def _others(self) -> list[FoundRun]:
        return [one for one in find_runs(self.folder) if one.instance != self._run_file.instance]

    def _set_aside(self, damage: DamagedFile) -> None:
        self._segments = {k: one for k, one in self._segments.items() if one.path != damage.path}
        if damage.path != self.folder.totals:
            with suppress(FormatError, FileNotFoundError):  # the damage is often elsewhere
                retention.keep_usage(self.folder, damage.path, self._max_bytes)
        with suppress(FileNotFoundError):
            target = self.folder.set_aside(damage.path)
            self.set_aside.append(f"{damage}. It is set aside as {target.name}")
