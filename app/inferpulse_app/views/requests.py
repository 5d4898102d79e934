"""One request as a waterfall, and lists of requests with their explanations."""

import sys
from collections.abc import Iterator

from rich.text import Text

from inferpulse.companion.analysis.requests.phases import MAX_PHASES
from inferpulse.schema.timeline import Delay, Phase, Timeline
from inferpulse_app.records.labels import NO_LABELS, NodeLabels
from inferpulse_app.records.request_lists import FoundRequest, RequestLists
from inferpulse_app.records.schema import AffectedRequest
from inferpulse_app.views import values
from inferpulse_app.views.cache import request_line
from inferpulse_app.views.events import event_line
from inferpulse_app.views.lines import Part, heading, labelled, line, table

_COLOURS = {
    "admission": "yellow",
    "queue": "yellow",
    "wait": "yellow",
    "tokenize": "cyan",
    "prefill": "blue",
    "decode": "green",
    "preempted": "red",
}
_TITLES = {
    "in_flight": "In flight, longest first",
    "no_outcome": "With no outcome, newest first",
    "unfinished": "Unfinished when their process ended, newest first",
    "other_attempts": "Other requests with that id, newest first",
    "failed": "Failed or timed out, newest first",
    "slowest": "Slowest",
    "rejected": "Rejected, newest first",
    "affected": "Requests in flight then, oldest first",
}
_HEADER = ("ID", "RECEIVED", "OUTCOME", "TOTAL", "TTFT", "CALLER'S REQUEST ID")
MAX_BAR_CELLS = 100
MAX_DELAYS = 10


def timeline_lines(
    timeline: Timeline, labels: NodeLabels, width: int, *, with_events: bool
) -> Iterator[Text]:
    reason = f" ({timeline.reason})" if timeline.reason else ""
    status = f", HTTP {timeline.status_code}" if timeline.status_code else ""
    yield labelled("Request", (timeline.id, "bold"), "  ", _outcome(timeline), reason, status)
    if node := labels.of(timeline.node, timeline.node_id):
        yield labelled("Node", node)
    others = {"caller's request id": timeline.client_id, "response id": timeline.response_id}
    if known := [f"{name} {value}" for name, value in others.items() if value]:
        yield labelled("Other ids", ", ".join(known))
    path = f" on {timeline.path}" if timeline.path else ""
    yield labelled("Received", values.date_and_time(timeline.received_at), path)
    if timeline.tenant is not None:
        unusual = timeline.priority not in (None, "normal")
        yield labelled(
            "Tenant", timeline.tenant, f", {timeline.priority} priority" if unusual else ""
        )
    if timeline.session is not None:
        yield labelled("Session", timeline.session)
    yield labelled("Model", timeline.model or values.UNKNOWN)
    tokens = timeline.input_tokens, timeline.cached_tokens, timeline.output_tokens
    yield labelled("Tokens", "{} in ({} cached), {} out".format(*map(values.count, tokens)))
    if timeline.cache is not None:
        yield request_line(timeline.cache)
    times = map(values.seconds, (timeline.ttft_s, timeline.duration_s))
    gap = timeline.longest_gap_s
    longest = "" if gap is None else f", longest gap {values.seconds(gap)}"
    extent = "when last seen" if timeline.unfinished else "in all"
    yield labelled("Time", "{} to the first token, {} {}".format(*times, extent), longest)
    if timeline.predicted_ttft_s is not None:
        yield labelled(
            "Predicted", f"{values.seconds(timeline.predicted_ttft_s)} to the first token"
        )
    if timeline.met_targets is not None:
        missed = f"missed ({timeline.miss_cause or values.UNKNOWN})", "red"
        yield labelled("Targets", ("met", "green") if timeline.met_targets else missed)
    if timeline.gpu_seconds is not None:
        yield labelled("Cost", *_cost(timeline))
    if timeline.phases:
        yield line()
        yield from _waterfall(timeline, width)
    if timeline.delays:
        yield line()
        yield from _delays(timeline.delays)
    if timeline.advice:
        yield labelled("To help", timeline.advice)
    if with_events and timeline.events:
        omitted = f"{timeline.omitted_events} more were not kept" if timeline.omitted_events else ""
        yield from heading("Events", omitted)
        origin = timeline.received_at or timeline.events[0].time
        for event in timeline.events:
            yield event_line(event, f"{event.time - origin:+9.3f}", with_id=False)
    elif with_events:
        yield from heading("Events", "they are no longer kept")
    if timeline.explanation:
        yield line()
        yield line((timeline.explanation, "bold"))


def attempt_lines(found: FoundRequest, labels: NodeLabels, limit: int) -> Iterator[Text]:
    """The other requests that have the id which was asked for."""
    several = labels.several or any(
        other.node != found.timeline.node for other in found.other_attempts
    )
    attempts = {"other_attempts": found.other_attempts[:limit]}
    yield from list_lines(attempts, labels._replace(several=several))
    if len(found.other_attempts) > limit:
        yield line(("There are more; --limit shows them.", "dim"))


def list_lines(lists: RequestLists, labels: NodeLabels = NO_LABELS) -> Iterator[Text]:
    """One table throughout, so that the columns of all the lists line up."""
    timelines = [one for listed in lists.values() for one in listed]
    nodes = {labels.of(timeline.node, timeline.node_id) for timeline in timelines}
    names_nodes = labels.several or len(nodes.union(labels.by_id.values()) - {None}) > 1
    header, *body = table(_HEADER, map(_row, timelines), "<<<>><")
    remaining = iter(body)
    for number, name in enumerate(name for name in lists if lists[name]):
        yield from heading(_TITLES[name])
        if number == 0:
            yield header
        for timeline in lists[name]:
            yield next(remaining)
            node = labels.of(timeline.node, timeline.node_id) if names_nodes else None
            if timeline.explanation or node:
                yield line("  ", (f"{node} " if node else "", "bold"), timeline.explanation or "")


def _cost(timeline: Timeline) -> Iterator[str]:
    yield f"{values.seconds(timeline.gpu_seconds)} of GPU time"
    if timeline.energy_joules is not None:
        yield f", {timeline.energy_joules:,.1f} J"
    if (timeline.delayed_others_s or 0) >= 0.01:
        yield f"; delayed others by {values.seconds(timeline.delayed_others_s)}"


def _delays(delays: list[Delay]) -> list[Text]:
    rows: list[list[Part]] = [
        [
            delay.cause[:20],
            "0" if delay.start_s <= 0 else values.seconds(delay.start_s),
            values.seconds(delay.seconds),
            ((delay.request_id or "")[:40], "cyan"),
            delay.tenant or "",
        ]
        for delay in delays[:MAX_DELAYS]
    ]
    lines = table(("DELAY", "START", "LOST", "REQUEST", "TENANT"), rows, "<>><<")
    if rest := delays[MAX_DELAYS:]:
        seconds = values.seconds(sum(delay.seconds for delay in rest))
        lines.append(line((f"And {seconds} in {len(rest)} more, which --json lists.", "dim")))
    return lines


def _row(timeline: Timeline) -> list[Part]:
    return [
        (timeline.id[:40], "cyan"),
        values.time_of_day(timeline.received_at),
        _outcome(timeline),
        values.seconds(timeline.duration_s) + ("+" if timeline.unfinished else ""),
        values.seconds(timeline.ttft_s),
        timeline.client_id or "",
    ]


def _outcome(timeline: Timeline) -> Part:
    if timeline.outcome or timeline.unfinished:
        return values.styled_status(timeline.outcome or "unfinished")
    is_saved = timeline.rebuilt or isinstance(timeline, AffectedRequest)
    return "no outcome" if is_saved else "in flight"


def _waterfall(timeline: Timeline, width: int) -> Iterator[Text]:
    phases = sorted(timeline.phases, key=lambda phase: (phase.index or 0, phase.start_s))
    several = len({phase.index for phase in phases} - {None}) > 1
    rows = [
        [
            phase.name[:20] + (f" #{phase.index}" if several and phase.index is not None else ""),
            "0" if phase.start_s < 1e-9 else values.seconds(phase.start_s),
            values.seconds(phase.duration_s) + ("+" if phase.open else ""),
        ]
        for phase in phases
    ]
    header, *labels = table(("PHASE", "START", "TOOK"), rows, "<>>")
    cells = min(max(width - header.cell_len - 2, 10), MAX_BAR_CELLS)
    total = max(timeline.duration_s or 0, *(phase.start_s + phase.duration_s for phase in phases))
    yield line(header, ("  0" + values.seconds(total).rjust(cells - 1), "dim"), crop=True)
    for label, phase in zip(labels, phases, strict=True):
        yield line(label, "  ", *_bar(phase, total, cells), crop=True)
    if len(phases) >= MAX_PHASES:
        yield line((f"Only the first {MAX_PHASES} phases are kept.", "dim"))


def _bar(phase: Phase, total: float, cells: int) -> list[Part]:
    scale = cells / total if total >= 1e-9 else 0
    start = min(max(round(phase.start_s * scale), 0), cells - 1)
    length = min(round((phase.start_s + phase.duration_s) * scale), cells) - start
    full, sliver = "█▏" if sys.stdout.encoding.lower().startswith("utf") else "#|"
    # A phase too short for one cell must not look as long as one.
    bar = full * length if length > 0 and phase.duration_s * scale >= 0.5 else sliver
    return [" " * start, (bar, _COLOURS.get(phase.name, "dim"))]
