"""An incident, or a journal's summary, as a page."""

import re
import shlex
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.text import Text

from inferpulse_app.records.overview import overview_of
from inferpulse_app.records.schema import Event, Incident, Parsed
from inferpulse_app.records.search import timelines_of
from inferpulse_app.records.summary import MAX_OPEN, PERCENTILES, Summary
from inferpulse_app.views import values
from inferpulse_app.views.events import event_line
from inferpulse_app.views.lines import Part, Screen, copyable, heading, labelled, line, table
from inferpulse_app.views.node import reading_text, state_lines, status_with_reasons
from inferpulse_app.views.overview import overview_lines
from inferpulse_app.views.requests import list_lines

LAST_EVENTS = 5
_ROUTINE = re.compile(r"capacity_changed|events_coalesced|events_sampled|cache_eviction")
_METRIC_TITLES = {
    "duration_s": "Total time",
    "ttft_s": "To the first token",
    "time_per_output_token_s": "Per output token",
    "input_tokens": "Input tokens",
    "output_tokens": "Output tokens",
}


def incident_lines(
    path: Path, parsed: Parsed[Incident], limit: int, tenant: str | None
) -> Iterator[Text]:
    incident, affected = parsed.value, timelines_of(parsed, tenant)
    yield line((incident.summary, "bold red"))
    yield line()
    yield labelled("Cause", incident.cause)
    elapsed = time.time() - incident.time
    ago = f" ({values.age(elapsed)} ago)" if elapsed >= 0 else ""
    yield labelled("When", values.date_and_time(incident.time), ago)
    host, pid, version = (
        values.UNKNOWN if fact is None else fact
        for fact in (incident.host, incident.pid, incident.version)
    )
    yield labelled("Process", f"{host}, pid {pid}, inferpulse {version}")
    yield copyable(labelled("File", str(path)))
    yield from _events("Triggers", incident.triggers)
    if (state := incident.state) is not None:
        yield from heading("The node at the first trigger")
        status = status_with_reasons(state.node.status, state.node.reasons)
        yield labelled("Status", *status, f", up {values.age(state.node.uptime_s)}")
        yield from state_lines(state)
        for device in state.devices:
            history = incident.device_history.get(device.id)
            if history and device.memory_used_bytes is None:
                read_at, reading = values.time_of_day(history[-1].time), reading_text(history[-1])
                yield labelled(f"GPU {values.count(device.index)}", f"at {read_at}: {reading}")
    first_seq = min((trigger.seq for trigger in incident.triggers), default=None)
    earlier = [e for e in incident.events if first_seq is None or e.seq < first_seq]
    notable = [e for e in earlier if e.request_id is None and not _ROUTINE.search(e.kind)]
    yield from _events("The node's events before it", notable[-LAST_EVENTS:])
    if (overview := overview_of((one.value for one in affected), limit)) and overview.causes:
        yield from overview_lines(overview)
    yield from list_lines({"affected": affected[:limit]})
    if (more := len(affected) - limit) > 0:
        yield line((f"The file has {more} more; --limit shows them.", "dim"))
    if affected:
        yield from _explain_hint(path)


def repeat_cause_if_scrolled(screen: Screen, lines: Iterable[Text]) -> list[Text]:
    """An incident's first line again, where it would have scrolled off the screen."""
    page = list(lines)
    scrolls = screen.is_terminal and len(screen.fit(page)) >= screen.console.height - 2
    return [*page, line(), page[0]] if scrolls else page


def summary_lines(summary: Summary) -> Iterator[Text]:
    journal = summary.journal
    if overview := list(overview_lines(summary.overview)):
        yield from (*overview[1:], line())
    yield copyable(labelled("Journal", str(journal.path)))
    span = map(values.date_and_time, (summary.first_time, summary.last_time))
    yield labelled("From", " to ".join(span))
    losses = f", {journal.missing:,} missing between them" if journal.missing else ""
    losses += f", {values.pluralize(journal.skipped, 'line')} skipped" if journal.skipped else ""
    yield labelled("Events", values.count(summary.events), (losses, "yellow"))
    rows: list[list[Part]] = []
    for outcome, reasons in summary.outcomes.items():
        breakdown = ", ".join(f"{reason} {number:,}" for reason, number in reasons.most_common())
        rows.append([values.styled_status(outcome), values.count(reasons.total()), breakdown])
    if summary.no_outcome is None:
        rows.append(["no outcome", values.UNKNOWN, f"over {MAX_OPEN:,} were open at one time"])
    elif summary.no_outcome:
        rows.append(["no outcome", values.count(summary.no_outcome), ""])
    yield line()
    yield from table(("OUTCOME", "COUNT", "REASONS"), rows, "<><")
    yield line()
    yield from _percentiles(summary)
    yield from _events(
        "The node's last starts, stops and faults", [e.event for e in summary.node_events]
    )
    lists = summary.requests()
    yield from list_lines(lists)
    if any(lists.values()):
        yield from _explain_hint(journal.path)


def _explain_hint(path: Path) -> Iterator[Text]:
    yield line()
    command = f"inferpulse explain ID --file {shlex.quote(str(path))}"
    yield copyable(line((f"For a waterfall: {command}", "dim")))


def _percentiles(summary: Summary) -> list[Text]:
    columns = [*(f"p{percentile}" for percentile in PERCENTILES), "max"]
    rows = []
    for name, title in _METRIC_TITLES.items():
        found = summary.distributions[name].describe()
        show = values.seconds if name.endswith("_s") else values.count
        rows.append([title, *(show(found[key]) for key in columns), values.count(found["count"])])
    return table(["COMPLETED REQUESTS", *columns, "KNOWN FOR"], rows, "<>>>>>")


def _events(title: str, events: list[Event]) -> Iterator[Text]:
    if events:
        yield from heading(title)
    for event in events:
        yield event_line(event, values.time_of_day(event.time, precise=True))
