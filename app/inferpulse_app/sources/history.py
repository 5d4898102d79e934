"""History on disk as a source, with the incidents beside it."""

from collections.abc import Sequence
from pathlib import Path

from inferpulse.companion.store.history.folder import FOLDER, HistoryFolder
from inferpulse.companion.store.history.opening import add_copies
from inferpulse.companion.store.history.recovery import unrecorded_stops
from inferpulse.companion.store.incident_files import FORMAT, VERSION, IncidentFolder
from inferpulse.companion.store.incident_requests import best_record
from inferpulse.schema.timeline import Timeline
from inferpulse_app.records.files import incident_files
from inferpulse_app.records.request_lists import HISTORY_LISTS
from inferpulse_app.records.schema import Incident, Parsed, parse
from inferpulse_app.sources.saved import SavedSource


class HistorySource(SavedSource):
    title = "History"
    lists = HISTORY_LISTS

    def __init__(self, paths: Sequence[Path], problems: Sequence[str] = ()) -> None:
        """Each is a state folder, its history folder, one file of that, or its incidents."""
        super().__init__(paths)
        self._reader.problems += problems
        # The history folder of each state folder.
        self._folders = {
            path.parent if path.name == FOLDER else path: HistoryFolder(
                path / FOLDER if (path / FOLDER).is_dir() else path
            )
            for path in paths
            if not path.is_file()
        }
        add_copies(self._reader, self._folders.values(), [p for p in paths if p.is_file()])

    async def timeline(self, any_id: str) -> Timeline | None:
        found = await super().timeline(any_id)
        for state_folder in self._folders:
            found = best_record(IncidentFolder(state_folder), found, any_id)
        if found is None:  # one that ended just before an incident is in that file's events
            from inferpulse_app.sources.recordings import from_events_before

            return from_events_before(self._load_each(self._incident_files()[-1:]), any_id)
        return found

    def unrecorded_stops(self) -> list[tuple[Path, Parsed[Incident]]]:
        """The runs that ended without stopping, since the last start. Oldest first."""
        found = []
        for path, folder in self._folders.items():
            with self._reader.guarding(folder.path):
                for stop in unrecorded_stops(folder, IncidentFolder(path)):
                    found.append((path, parse({"format": FORMAT, "v": VERSION, **stop}, Incident)))
        return found

    def _read_incidents(self) -> list[tuple[Path, Parsed[Incident]]]:
        return self._load_each(self._incident_files()) + self.unrecorded_stops()

    def _incident_files(self) -> list[Path]:
        return incident_files([one for path in self._folders for one in (path, path / "incidents")])
