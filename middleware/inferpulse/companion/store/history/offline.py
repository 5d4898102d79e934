"""The routes' answers, from a state folder and with no server. It creates nothing."""

from pathlib import Path
from typing import Any

import msgspec

from inferpulse.companion.analysis.requests.search import Search, SearchResult, Selection, merge
from inferpulse.companion.store.history import lookups
from inferpulse.companion.store.history.folder import FOLDER, HistoryFolder
from inferpulse.companion.store.history.reader import Reader
from inferpulse.companion.store.history.recovery import unrecorded_stops
from inferpulse.companion.store.history.summary import summarize
from inferpulse.companion.store.history.usage import read_usage
from inferpulse.companion.store.incident_files import FORMAT, VERSION, IncidentFolder
from inferpulse.companion.store.incident_requests import IncidentRequests


class SavedHistory:
    def __init__(self, path: Path) -> None:
        """`path` is a state folder, its history folder, or one history file."""
        # The files that the last call could not read.
        self.problems: list[str] = []
        self._only = path if path.is_file() else None
        inside = path / FOLDER
        self._folder = HistoryFolder(
            path.parent if self._only else inside if inside.is_dir() else path
        )
        is_state_folder = self._folder.path == path and path.name != FOLDER
        self._incidents = IncidentFolder(path if is_state_folder else self._folder.path.parent)

    def exists(self) -> bool:
        """Also if it is there and cannot be read, so that the cause is reported."""
        reader = self._reader()
        return bool(reader.segments or reader.problems)

    def find(self, any_id: str) -> dict[str, Any] | None:
        found = lookups.find(self._reader(), any_id)
        return found if self._only else IncidentRequests(self._incidents).best_record(found, any_id)

    def requests(self, search: Search) -> dict[str, Any]:
        found = merge(search, [lookups.search(self._reader(), search, SearchResult([], 0))])
        return msgspec.json.decode(msgspec.json.encode(found.as_json()), type=dict[str, Any])

    def usage(self, selection: Selection) -> dict[str, Any]:
        return read_usage(self._reader(), selection).as_json(selection.tenant, by_node=True)

    def summary(self, selection: Selection) -> dict[str, Any]:
        return summarize(self._reader(), selection)

    def unclean_stops(self) -> list[dict[str, Any]]:
        """Oldest first."""
        try:
            found = unrecorded_stops(self._folder, self._incidents)
        except OSError as error:
            self.problems, found = [f"history cannot be read: {error}"], []
        return [{"format": FORMAT, "v": VERSION, **incident} for incident in found]

    def _reader(self) -> Reader:
        reader = Reader(self._folder, only=self._only)
        self.problems = reader.problems
        return reader
