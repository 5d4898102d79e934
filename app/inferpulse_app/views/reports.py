"""What a journal, or a range of history, adds up to, as a page."""

from collections.abc import Iterator, Mapping

from rich.text import Text

from inferpulse.schema.summary import PERCENTILES, Summary
from inferpulse_app.records.overview import overview_of
from inferpulse_app.records.totals import Totals, counts_of, ended_of
from inferpulse_app.sources.group import SourceGroup
from inferpulse_app.sources.opening import Location
from inferpulse_app.sources.recordings import JournalSource
from inferpulse_app.sources.reports import RangeReport
from inferpulse_app.views import values
from inferpulse_app.views.events import event_section
from inferpulse_app.views.incidents import incident_list_lines
from inferpulse_app.views.lines import Part, labelled, line, table
from inferpulse_app.views.overview import overview_lines
from inferpulse_app.views.requests import list_lines
from inferpulse_app.views.sources import explain_hint, source_lines

MAX_NODES = 50
_METRIC_TITLES = {
    "duration_s": "Total time",
    "ttft_s": "To the first token",
    "time_per_output_token_s": "Per output token",
    "input_tokens": "Input tokens",
    "output_tokens": "Output tokens",
}
_NODE_HEADER = ("NODE", "REQUESTS", "FAILED", "REJECTED", "TTFT p50", "TTFT p99", "TOTAL p99")


def range_report_lines(
    report: RangeReport, group: SourceGroup, location: Location, limit: int
) -> Iterator[Text]:
    totals, whole = report.totals, report.totals.whole
    if overview := list(overview_lines(overview_of(whole, limit))):
        yield from (*overview[1:], line())
    yield from source_lines(group, report.wanted, totals.by_node, totals)
    if report.journal is not None:
        yield from _journal_lines(report.journal)
    if totals.requests or totals.no_outcome:
        yield labelled(
            "Requests", f"{totals.requests:,}, from {_span(whole.first_at, whole.last_at)}"
        )
        yield from (line(), *_outcomes(totals), line(), *_percentiles(whole))
    else:
        yield labelled("Requests", "none that has ended is recorded")
    yield from _by_node({label: n for label, n in totals.by_node.items() if ended_of(n)})
    yield from incident_list_lines("Incidents", report.incidents, limit)
    yield from event_section("The last starts, stops and faults", totals.node_events)
    yield from list_lines(report.lists, group.labels)
    if any(report.lists.values()):
        is_from_disk = not (group.replicas or location.files)
        yield from explain_hint(Location(files=tuple(group.paths)) if is_from_disk else location)


def _journal_lines(source: JournalSource) -> Iterator[Text]:
    journal = source.journal
    yield labelled("From", _span(source.first_time, source.last_time))
    losses = f", {journal.missing:,} missing between them" if journal.missing else ""
    losses += f", {values.pluralize(journal.skipped, 'line')} skipped" if journal.skipped else ""
    yield labelled("Events", values.count(source.events), (losses, "yellow"))


def _span(first: float | None, last: float | None) -> str:
    return " to ".join(map(values.date_and_time, (first, last)))


def _outcomes(totals: Totals) -> list[Text]:
    rows: list[list[Part]] = []
    for outcome, reasons in totals.reasons.items():
        breakdown = ", ".join(f"{reason} {number:,}" for reason, number in reasons.items())
        why = "their process ended first" if outcome == "unfinished" else breakdown
        rows.append([values.styled_status(outcome), values.count(sum(reasons.values())), why])
    if totals.no_outcome:
        rows.append(["no outcome", values.count(totals.no_outcome), ""])
    return table(("OUTCOME", "COUNT", "REASONS"), rows, "<><")


def _percentiles(summary: Summary) -> list[Text]:
    columns = [*(f"p{percentile}" for percentile in PERCENTILES), "max"]
    rows = []
    for name, title in _METRIC_TITLES.items():
        found = summary.distributions[name]
        show = values.seconds if name.endswith("_s") else values.count
        figures = (show(getattr(found, key)) for key in columns)
        rows.append([title, *figures, values.count(found.count)])
    return table(["COMPLETED REQUESTS", *columns, "KNOWN FOR"], rows, "<>>>>>")


def _by_node(nodes: Mapping[str | None, Summary]) -> Iterator[Text]:
    if len(nodes) < 2:
        return
    rows = []
    for label, node in sorted(nodes.items(), key=lambda item: -item[1].requests):
        ended = counts_of(ended_of(node))
        failed = sum(ended.get(name, 0) for name in ("failed", "timed_out", "unfinished"))
        ttft, total = (node.distributions[name] for name in ("ttft_s", "duration_s"))
        counts = map(values.count, (sum(ended.values()), failed, ended.get("rejected", 0)))
        times = map(values.seconds, (ttft.p50, ttft.p99, total.p99))
        rows.append([label or values.UNKNOWN, *counts, *times])
    yield from (line(), *table(_NODE_HEADER, rows[:MAX_NODES], "<>>>>>>"))
    if len(rows) > MAX_NODES:
        yield line((f"And {len(rows) - MAX_NODES:,} more, which --json lists.", "dim"))
