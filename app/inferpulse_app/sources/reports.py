"""What `report` shows of some sources: an incident, or what a range of time added up to."""

from typing import Any, NamedTuple

from inferpulse.companion.store.query.selection import Selection
from inferpulse.schema.timeline import Timeline
from inferpulse_app.records.request_lists import RequestLists
from inferpulse_app.records.schema import Incident, ListedIncident, Parsed
from inferpulse_app.records.totals import Totals
from inferpulse_app.sources.group import SourceGroup
from inferpulse_app.sources.protocol import Source
from inferpulse_app.sources.recordings import JournalSource
from inferpulse_app.sources.requests import notable_requests
from inferpulse_app.sources.totals import add_up_requests


class IncidentReport(NamedTuple):
    # Its file, or the state folder if it has none yet.
    path: str
    incident: Parsed[Incident]
    # The others that are kept, newest first.
    others: tuple[ListedIncident, ...] = ()

    def affected(self, wanted: Selection) -> list[Timeline]:
        return [one for one in self.incident.value.requests if wanted.matches(one)]

    def to_json(self) -> dict[str, Any]:
        others = {"other_incidents": self.others} if self.others else {}
        return {"path": self.path, "incident": self.incident.raw, **others}


class RangeReport(NamedTuple):
    wanted: Selection
    totals: Totals
    lists: RequestLists
    # Newest first.
    incidents: list[ListedIncident]
    # If nothing else was read.
    journal: JournalSource | None

    def to_json(self, limit: int) -> dict[str, Any]:
        totals = self.totals
        found = {**totals.to_json(limit), "requests": self.lists}
        if self.journal is not None:
            found |= {**self.journal.to_json(), "no_outcome": totals.no_outcome}
            return {"path": str(self.journal.paths[0]), "journal": found}
        found |= {name: getattr(self.wanted, name) for name in ("since", "until", "tenant")}
        return {"history": {**found, "oldest_at": totals.oldest_at, "incidents": self.incidents}}


async def report_range(group: SourceGroup, wanted: Selection, limit: int) -> RangeReport:
    totals = await add_up_requests(group, wanted, limit)
    lists = await notable_requests(group, wanted, limit)
    incidents = [one for one in await _incidents(group) if wanted.covers(one.time)]
    if not (totals.requests or incidents):
        group.refuse_if_unreadable()
    only = group.saved[0] if len(group.saved) == 1 and not group.replicas else None
    journal = only if isinstance(only, JournalSource) else None
    return RangeReport(wanted, totals, lists, incidents, journal)


async def report_incident(group: SourceGroup, incident_id: str | None) -> IncidentReport | None:
    """With no id, the newest."""
    listed = await _incidents(group)
    chosen = next((one for one in listed if incident_id in (None, one.id)), None)
    if chosen is None:
        return None
    owners = await group.ask(lambda source: _if_it_has(source, chosen.id))

    async def fetch(source: Source) -> Parsed[Incident] | None:
        is_first = source is next(filter(None, owners), None)
        return await source.incident(chosen.id) if is_first else None

    if (found := next(filter(None, await group.ask(fetch)), None)) is None:
        raise group.not_found("incident", chosen.id)
    others = tuple(one for one in listed if one is not chosen and incident_id is None)
    return IncidentReport(chosen.path or "", found, others)


async def _incidents(group: SourceGroup) -> list[ListedIncident]:
    """Nodes that share a state folder list the same ones."""
    answers = await group.ask(lambda source: source.incidents())
    by_id = {one.id: one for listed in answers for one in listed}
    return sorted(by_id.values(), key=lambda one: -one.time)


async def _if_it_has(source: Source, incident_id: str) -> Source | None:
    return source if any(one.id == incident_id for one in await source.incidents()) else None
