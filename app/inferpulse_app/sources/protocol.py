"""What a running node and a file can both answer."""

from collections.abc import Sequence
from typing import Protocol

from inferpulse.companion.store.query.selection import Search, Selection
from inferpulse.companion.store.query.summary import SummaryAnswer
from inferpulse.companion.store.query.usage import Grouping
from inferpulse.schema.runs import RecordedRun, RunDetail
from inferpulse.schema.timeline import Timeline
from inferpulse.schema.usage import UsageByRun
from inferpulse_app.records.schema import Incident, ListedIncident, Parsed


class Source(Protocol):
    # The names of the lists of notable requests that it has.
    lists: Sequence[str]

    @property
    def problems(self) -> list[str]:
        """What its answers had to leave out, such as a damaged file."""

    async def requests(self, wanted: Search) -> list[Timeline]: ...

    async def timeline(self, any_id: str) -> Timeline | None: ...

    async def usage(self, wanted: Selection, grouping: Grouping) -> UsageByRun: ...

    async def summary(self, wanted: Selection) -> SummaryAnswer: ...

    async def runs(self, wanted: Selection, detail: RunDetail) -> list[RecordedRun]: ...

    async def incidents(self) -> list[ListedIncident]: ...

    async def incident(self, incident_id: str) -> Parsed[Incident]:
        """One that `incidents` has listed."""
