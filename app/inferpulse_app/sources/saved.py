"""Files as sources, read with no server by the queries that a node runs. Nothing is created."""

from collections.abc import Sequence
from pathlib import Path

from inferpulse.companion.store.query.reader import Reader
from inferpulse.companion.store.query.requests import find, search
from inferpulse.companion.store.query.runs import read_runs
from inferpulse.companion.store.query.selection import Search, Selection
from inferpulse.companion.store.query.summary import SummaryAnswer, summarize
from inferpulse.companion.store.query.usage import Grouping, read_usage
from inferpulse.schema.runs import RecordedRun, RunDetail
from inferpulse.schema.timeline import Timeline
from inferpulse.schema.usage import UsageByRun
from inferpulse_app.exits import CommandError
from inferpulse_app.records.files import load_incident
from inferpulse_app.records.schema import Incident, ListedIncident, Parsed


class SavedSource:
    """All the files of one kind. They are one source, since a run may be spread over several."""

    # What a page calls them.
    title = ""
    lists: Sequence[str] = ()

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self._reader = Reader()
        self._incidents: dict[str, Parsed[Incident]] = {}

    @property
    def problems(self) -> list[str]:
        return self._reader.problems

    async def requests(self, wanted: Search) -> list[Timeline]:
        return search(self._reader, wanted).requests

    async def timeline(self, any_id: str) -> Timeline | None:
        return find(self._reader, any_id)

    async def usage(self, wanted: Selection, grouping: Grouping) -> UsageByRun:
        return read_usage(self._reader, wanted, grouping)

    async def summary(self, wanted: Selection) -> SummaryAnswer:
        return summarize(self._reader, wanted)

    async def runs(self, wanted: Selection, detail: RunDetail) -> list[RecordedRun]:
        return read_runs(self._reader, wanted, detail).runs

    async def incidents(self) -> list[ListedIncident]:
        listed = []
        for path, found in self._read_incidents():
            self._incidents[(one := found.value).id] = found
            listed.append(
                ListedIncident(one.time, one.summary, one.id, one.cause, one.node, str(path))
            )
        return listed

    async def incident(self, incident_id: str) -> Parsed[Incident]:
        return self._incidents[incident_id]

    def _read_incidents(self) -> list[tuple[Path, Parsed[Incident]]]:
        return []

    def _load_each(self, files: Sequence[Path]) -> list[tuple[Path, Parsed[Incident]]]:
        found = []
        for path in files:
            try:
                found.append((path, load_incident(path)))
            except CommandError as error:
                self._reader.note(error.message)
        return found
