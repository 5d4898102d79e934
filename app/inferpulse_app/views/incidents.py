"""An incident as a page, and a list of incidents."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.text import Text

from inferpulse.companion.store.query.selection import Selection
from inferpulse_app.records.overview import overview_of
from inferpulse_app.records.schema import Incident, ListedIncident
from inferpulse_app.records.tables import summarize_listed
from inferpulse_app.sources.group import SourceGroup
from inferpulse_app.sources.opening import Location
from inferpulse_app.sources.reports import IncidentReport
from inferpulse_app.views import values
from inferpulse_app.views.events import event_section
from inferpulse_app.views.lines import Part, Screen, copyable, heading, labelled, line, table
from inferpulse_app.views.node import reading_text, state_lines, status_with_reasons
from inferpulse_app.views.overview import overview_lines
from inferpulse_app.views.requests import list_lines
from inferpulse_app.views.sources import explain_hint, source_lines

LAST_EVENTS = 5
_ROUTINE = re.compile(r"capacity_changed|events_coalesced|events_sampled|cache_eviction")


def incident_lines(
    report: IncidentReport,
    group: SourceGroup,
    location: Location,
    wanted: Selection,
    limit: int,
) -> Iterator[Text]:
    incident, affected = report.incident.value, report.affected(wanted)
    yield from _facts(incident)
    if group.replicas or not Path(report.path).is_dir():
        yield copyable(labelled("File", report.path))
    else:
        yield copyable(labelled("History", report.path))
    yield from event_section("Triggers", [(event, None) for event in incident.triggers])
    yield from _state(incident)
    first_seq = min((trigger.seq for trigger in incident.triggers), default=None)
    earlier = [e for e in incident.events if first_seq is None or e.seq < first_seq]
    notable = [(e, None) for e in earlier if e.request_id is None and not _ROUTINE.search(e.kind)]
    yield from event_section("The node's events before it", notable[-LAST_EVENTS:])
    if (overview := overview_of(summarize_listed(affected).total, limit)) and overview.causes:
        yield from overview_lines(overview)
    yield from list_lines({"affected": affected[:limit]})
    if (more := len(affected) - limit) > 0:
        yield line((f"The incident has {more} more; --limit shows them.", "dim"))
    yield from incident_list_lines("Other incidents", report.others, limit)
    if group.replicas:
        yield from (line(), *source_lines(group))
    if affected:
        yield from explain_hint(
            location if group.replicas else Location(files=(Path(report.path),))
        )


def incident_list_lines(
    title: str, incidents: Sequence[ListedIncident], limit: int
) -> Iterator[Text]:
    if not incidents:
        return
    shown = incidents[:limit]
    rows: list[list[Part]] = [
        [(one.id, "cyan"), values.time_of_day(one.time), (one.cause or "", "red"), one.node or ""]
        for one in shown
    ]
    header, *body = table(("INCIDENT", "WHEN", "CAUSE", "NODE"), rows, "<<<<")
    yield from (*heading(f"{title}, newest first", "--incident ID shows one"), header)
    for row, one in zip(body, shown, strict=True):
        yield from (row, line("  ", one.summary))
    if (more := len(incidents) - limit) > 0:
        yield line((f"There are {more} more; --limit shows them.", "dim"))


def repeat_cause_if_scrolled(screen: Screen, lines: Iterable[Text]) -> list[Text]:
    """An incident's first line again, where it would have scrolled off the screen."""
    page = list(lines)
    scrolls = screen.is_terminal and len(screen.fit(page)) >= screen.console.height - 2
    return [*page, line(), page[0]] if scrolls else page


def _facts(incident: Incident) -> Iterator[Text]:
    yield line((incident.summary, "bold red"))
    yield line()
    yield labelled("Cause", incident.cause)
    elapsed = time.time() - incident.time
    ago = f" ({values.age(elapsed)} ago)" if elapsed >= 0 else ""
    yield labelled("When", values.date_and_time(incident.time), ago)
    node, host, pid, version = (
        values.UNKNOWN if fact is None else fact
        for fact in (incident.node, incident.host, incident.pid, incident.version)
    )
    yield labelled("Node", str(node))
    yield labelled("Process", f"{host}, pid {pid}, inferpulse {version}")


def _state(incident: Incident) -> Iterator[Text]:
    if (state := incident.state) is None:
        return
    yield from heading("The node at the first trigger")
    status = status_with_reasons(state.node.status, state.node.reasons)
    yield labelled("Status", *status, f", up {values.age(state.node.uptime_s)}")
    yield from state_lines(state)
    for device in state.devices:
        history = incident.device_history.get(device.id)
        if history and device.memory_used_bytes is None:
            read_at, reading = values.time_of_day(history[-1].time), reading_text(history[-1])
            yield labelled(f"GPU {values.count(device.index)}", f"at {read_at}: {reading}")
