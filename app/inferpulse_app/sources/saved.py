"""History and incidents on disk, read with no server. Nothing is created."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from inferpulse.companion.analysis.requests.search import Search, Selection
from inferpulse.companion.store.history.folder import FOLDER
from inferpulse.companion.store.history.offline import SavedHistory
from inferpulse_app.exits import CommandError, Exit
from inferpulse_app.records.files import holds_history, incident_files, load_incident
from inferpulse_app.records.history_schema import HistorySummary, RequestList, UsageByRun
from inferpulse_app.records.request_filter import EVERY_REQUEST, RequestFilter
from inferpulse_app.records.schema import Incident, ListedIncident, Parsed, Timeline, parse
from inferpulse_app.records.search import find_in_incident

T = TypeVar("T")


class SavedSource:
    def __init__(self, path: Path) -> None:
        """`path` is a state folder, its history folder, or one history file."""
        self.path = path
        self.problems: list[str] = []
        self.keeps_history = holds_history(path)
        self._history = SavedHistory(path)
        self._state_folder = path.parent if path.name == FOLDER else path
        # By id, each with its file, or with itself if the next start has yet to write it.
        self._incidents: dict[str, Path | Parsed[Incident]] = {}

    async def requests(self, **query: Any) -> list[Parsed[Timeline]]:
        outcomes = frozenset(filter(None, query.pop("outcome", "").split(",")))
        search = Search(outcomes=outcomes, slowest_first=bool(query.pop("sort", None)), **query)
        listing = self._parse(self._history.requests(search), RequestList).value
        return [self._parse(raw, Timeline) for raw in listing.requests]

    async def timeline(self, any_id: str) -> Parsed[Timeline] | None:
        if (raw := self._parse(self._history.find(any_id), object).raw) is not None:
            return self._parse(raw, Timeline)
        # One that ended just before an incident is in that file's events.
        for path in self._incident_files()[-1:]:
            if incident := self._load(path):
                found = find_in_incident(incident, any_id, EVERY_REQUEST)
                return found and found.timeline
        return None

    async def usage(self, wanted: RequestFilter) -> UsageByRun:
        return self._parse(self._history.usage(Selection(**wanted._asdict())), UsageByRun).value

    async def summary(self, wanted: RequestFilter) -> HistorySummary:
        answer = self._history.summary(Selection(**wanted._asdict()))
        return self._parse(answer, HistorySummary).value

    async def incidents(self) -> list[ListedIncident]:
        listed = []
        kept: list[Path | Parsed[Incident]] = [*self._incident_files(), *self.unrecorded_stops()]
        for saved in kept:
            if found := (self._load(saved) if isinstance(saved, Path) else saved):
                one = found.value
                self._incidents[one.id] = saved
                path = str(saved if isinstance(saved, Path) else self.path)
                listed.append(
                    ListedIncident(one.time, one.summary, one.id, one.cause, one.node, path)
                )
        return listed

    async def incident(self, incident_id: str) -> Parsed[Incident]:
        saved = self._incidents[incident_id]
        return load_incident(saved) if isinstance(saved, Path) else saved

    def unrecorded_stops(self) -> list[Parsed[Incident]]:
        """The runs that ended without stopping, since the last start. Oldest first."""
        if not self.keeps_history or self.path.is_file():
            return []
        found = self._parse(self._history.unclean_stops(), list[Any]).value
        return [self._parse(raw, Incident) for raw in found]

    def _incident_files(self) -> list[Path]:
        folder = self._state_folder
        return [] if self.path.is_file() else incident_files([folder, folder / "incidents"])

    def _load(self, path: Path) -> Parsed[Incident] | None:
        try:
            return load_incident(path)
        except CommandError as error:
            self._note([error.message])
            return None

    def _parse(self, raw: Any, schema: type[T]) -> Parsed[T]:
        self._note(self._history.problems)
        try:
            return parse(raw, schema)
        except msgspec.ValidationError as error:
            raise CommandError(Exit.BAD_FILE, f"{self.path} has damaged data: {error}.") from None

    def _note(self, problems: list[str]) -> None:
        self.problems = list(dict.fromkeys([*self.problems, *problems]))
