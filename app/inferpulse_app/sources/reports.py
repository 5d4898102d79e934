"""What `report` shows of some sources: an incident, or what a range of time added up to."""

from pathlib import Path
from typing import Any, NamedTuple

from msgspec import to_builtins

from inferpulse_app.exits import CommandError, Exit, print_error
from inferpulse_app.records.files import incident_files, load_incident
from inferpulse_app.records.request_filter import RequestFilter
from inferpulse_app.records.schema import (
    Incident,
    ListedIncident,
    Parsed,
    RequestLists,
    lists_json,
)
from inferpulse_app.records.totals import Totals
from inferpulse_app.sources.group import SourceGroup
from inferpulse_app.sources.protocol import Source
from inferpulse_app.sources.requests import notable_requests
from inferpulse_app.sources.saved import SavedSource
from inferpulse_app.sources.totals import add_up_requests


class IncidentReport(NamedTuple):
    # Its file, or the state folder if it has none yet.
    path: str
    incident: Parsed[Incident]
    # The others that are kept, newest first.
    others: tuple[ListedIncident, ...] = ()

    def to_json(self) -> dict[str, Any]:
        others = {"other_incidents": to_builtins(self.others)} if self.others else {}
        return {"path": self.path, "incident": self.incident.raw, **others}


class HistoryReport(NamedTuple):
    wanted: RequestFilter
    totals: Totals
    lists: RequestLists
    # Newest first.
    incidents: list[ListedIncident]

    def to_json(self, limit: int) -> dict[str, Any]:
        return {
            "history": {
                **self.wanted._asdict(),
                **self.totals.to_json(limit),
                "incidents": to_builtins(self.incidents),
                "requests": lists_json(self.lists),
            }
        }


async def report_history(group: SourceGroup, wanted: RequestFilter, limit: int) -> HistoryReport:
    # With no range, a search looks only at the newest rows.
    whole = wanted if wanted.has_range else wanted._replace(since=0)
    totals, lists = await add_up_requests(group, whole), await notable_requests(group, whole, limit)
    incidents = [one for one in await _incidents(group) if wanted.covers(one.time)]
    if not (totals.requests or incidents):
        group.refuse_if_unreadable()
    return HistoryReport(wanted, totals, lists, incidents)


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


def newest_saved_incident(folders: list[Path]) -> IncidentReport | None:
    """Also a run that ended without stopping, which has no file until the next start."""
    found = []
    for source in map(SavedSource, folders):
        found += [IncidentReport(str(source.path), one) for one in source.unrecorded_stops()]
        for problem in source.problems:
            print_error(problem)
    files = incident_files([path for folder in folders for path in (folder, folder / "incidents")])
    for path in reversed(files):
        try:
            found.append(IncidentReport(str(path), load_incident(path)))
        except CommandError as error:
            if error.code is not Exit.BAD_FILE or not found:
                raise
            print_error(error.message)
    found.sort(key=lambda report: -report.incident.value.time)
    # A kill often follows the fault that led to it, and must not hide that.
    others = ((report.path, report.incident.value) for report in found[1:])
    listed = (ListedIncident(i.time, i.summary, i.id, i.cause, i.node, path) for path, i in others)
    return found[0]._replace(others=tuple(listed)) if found else None


async def _incidents(group: SourceGroup) -> list[ListedIncident]:
    """Nodes that share a state folder list the same ones."""
    answers = await group.ask(lambda source: source.incidents())
    by_id = {one.id: one for listed in answers for one in listed}
    return sorted(by_id.values(), key=lambda one: -one.time)


async def _if_it_has(source: Source, incident_id: str) -> Source | None:
    return source if any(one.id == incident_id for one in await source.incidents()) else None
