"""The page that `top` shows, for one node or for several."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from inferpulse_app.client.survey import Survey
from inferpulse_app.records.shapes import State, Timeline
from inferpulse_app.views import values
from inferpulse_app.views.lines import Part, Screen, labelled, line, table
from inferpulse_app.views.node import incident_line, problems, state_lines, status_parts
from inferpulse_app.views.requests import Placed, placed_lines

_HEADER = ("NODE", "STATUS", "IN FLIGHT", "WAITING", "KV", "HEADROOM", "FAILED", "REQ/S", "UP")
# Among many nodes, old incidents would bury the news.
RECENT_S = 24 * 3600


def page(surveys: Sequence[Survey], before: Sequence[Survey], limit: int) -> list[Text]:
    """`before` is the round before, which rates need."""
    lists = _merge(surveys, limit)
    return [*_nodes(surveys, before), *placed_lines(lists)]


def fitted_page(
    screen: Screen, surveys: Sequence[Survey], before: Sequence[Survey], limit: int, height: int
) -> list[Text]:
    """Drops requests, the least telling first, until the page fits."""
    top, lists = screen.fit(_nodes(surveys, before)), _merge(surveys, limit)
    shown = {name: list(listed) for name, listed in lists.items()}
    while True:
        lines = top + screen.fit(placed_lines(shown))
        if len(lines) <= height or not any(shown.values()):
            return lines[:height]
        shown[max(reversed(shown), key=lambda name: len(shown[name]))].pop()


def _nodes(surveys: Sequence[Survey], before: Sequence[Survey]) -> Iterator[Text]:
    earlier = {survey.address: survey.state.value for survey in before if survey.state}
    if len(surveys) == 1:
        yield from _one_node(surveys[0], earlier.get(surveys[0].address))
        return
    rows = [_row(survey, earlier.get(survey.address)) for survey in surveys]
    yield from table(_HEADER, rows, "<<>>>>>>>")
    notes = [(s.address.label, note) for s in surveys for note in _notes(s)]
    if notes:
        yield line()
    for label, note in notes:
        yield labelled(label, note, width=0)


def _one_node(survey: Survey, earlier: State | None) -> Iterator[Text]:
    name = (survey.address.label, "bold")
    if survey.state is None:
        yield labelled("Node", name, "  ", values.code(survey.status))
        yield labelled("", survey.failure.why if survey.failure else "")
        return
    state = survey.state.value
    status = status_parts(state.node.status, state.node.reasons)
    rate = "" if (per_s := _rate(state, earlier)) is None else f", {per_s:.1f} requests/s"
    yield labelled("Node", name, "  ", *status, f", up {values.age(state.node.uptime_s)}{rate}")
    yield from state_lines(state)
    yield from incident_line(state)


def _row(survey: Survey, earlier: State | None) -> list[Part]:
    start: list[Part] = [survey.address.label, values.code(survey.status)]
    if survey.state is None:
        return [*start, *[values.UNKNOWN] * (len(_HEADER) - len(start))]
    state, totals = survey.state.value, survey.state.value.totals
    failed = (
        totals["failed"] + totals["timed_out"] if {"failed", "timed_out"} <= {*totals} else None
    )
    # Without the engine's word, those in our own queue are only the least that can be waiting.
    waiting = (state.engine.waiting or 0) + (state.capacity.queued or 0)
    at_least = f"{waiting}+" if waiting else values.UNKNOWN
    return [
        *start,
        values.count(state.in_flight),
        at_least if state.engine.waiting is None else values.count(waiting),
        values.percent(state.cache.usage_ratio),
        values.percent(state.capacity.headroom),
        values.count(failed),
        values.UNKNOWN if (per_s := _rate(state, earlier)) is None else f"{per_s:.1f}",
        values.age(state.node.uptime_s),
    ]


def _notes(survey: Survey) -> Iterator[Part]:
    if survey.failure is not None:
        yield survey.failure.why, "red"
    if survey.state is None:
        return
    state = survey.state.value
    if set(state.node.reasons) - {state.node.status}:
        yield line("is ", *status_parts(state.node.status, state.node.reasons))
    for device in state.devices:
        if not device.is_well:
            status = status_parts(device.status or "unknown", device.reasons)
            yield line(f"GPU {values.count(device.index)}: ", *status)
    yield from ((problem, "yellow") for problem in problems(state))
    for latest in state.incidents[:1]:
        if (age := state.time - latest.time) < RECENT_S:
            yield f"had an incident {values.age(age)} ago: {latest.summary}"


def _rate(state: State, earlier: State | None) -> float | None:
    if earlier is None or earlier.instance != state.instance or state.time <= earlier.time:
        return None
    now, then = state.totals.get("received"), earlier.totals.get("received")
    return None if now is None or then is None else (now - then) / (state.time - earlier.time)


def _merge(surveys: Sequence[Survey], limit: int) -> Placed:
    merged: dict[str, list[tuple[Timeline, str | None]]] = {}
    for survey in surveys:
        label = survey.address.label if len(surveys) > 1 else None
        for name, listed in survey.requests.items():
            merged.setdefault(name, []).extend((timeline.value, label) for timeline in listed)
    for name, placed in merged.items():
        field = "duration_s" if name in ("in_flight", "slowest") else "received_at"
        placed.sort(key=lambda entry: getattr(entry[0], field) or 0, reverse=True)
        del placed[limit:]
    return merged
