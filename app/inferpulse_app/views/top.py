"""The page that `top` shows, for one node or for several."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from inferpulse_app.client.snapshot import NodeSnapshot
from inferpulse_app.records.schema import State, Timeline
from inferpulse_app.views import values
from inferpulse_app.views.lines import Part, Screen, labelled, line, table
from inferpulse_app.views.node import incident_line, problems, state_lines, status_with_reasons
from inferpulse_app.views.requests import TimelinesWithNode, multi_node_list_lines

_HEADER = ("NODE", "STATUS", "IN FLIGHT", "WAITING", "KV", "HEADROOM", "FAILED", "REQ/S", "UP")
# With several nodes, only incidents this recent are shown.
RECENT_S = 24 * 3600


def page(
    snapshots: Sequence[NodeSnapshot], before: Sequence[NodeSnapshot], limit: int
) -> list[Text]:
    """`before` is the round before, which rates need."""
    lists = _merge(snapshots, limit)
    return [*_nodes(snapshots, before), *multi_node_list_lines(lists)]


def fitted_page(
    screen: Screen,
    snapshots: Sequence[NodeSnapshot],
    before: Sequence[NodeSnapshot],
    limit: int,
    height: int,
) -> list[Text]:
    """Drops requests from the end of the longest list until the page fits."""
    top, lists = screen.fit(_nodes(snapshots, before)), _merge(snapshots, limit)
    shown = {name: list(listed) for name, listed in lists.items()}
    while True:
        lines = top + screen.fit(multi_node_list_lines(shown))
        if len(lines) <= height or not any(shown.values()):
            return lines[:height]
        shown[max(reversed(shown), key=lambda name: len(shown[name]))].pop()


def _nodes(snapshots: Sequence[NodeSnapshot], before: Sequence[NodeSnapshot]) -> Iterator[Text]:
    earlier = {snapshot.address: snapshot.state.value for snapshot in before if snapshot.state}
    if len(snapshots) == 1:
        yield from _one_node(snapshots[0], earlier.get(snapshots[0].address))
        return
    rows = [_row(snapshot, earlier.get(snapshot.address)) for snapshot in snapshots]
    yield from table(_HEADER, rows, "<<>>>>>>>")
    notes = [(s.address.label, note) for s in snapshots for note in _notes(s)]
    if notes:
        yield line()
    for label, note in notes:
        yield labelled(label, note, width=0)


def _one_node(snapshot: NodeSnapshot, earlier: State | None) -> Iterator[Text]:
    name = (snapshot.address.label, "bold")
    if snapshot.state is None:
        yield labelled("Node", name, "  ", values.styled_status(snapshot.status))
        yield labelled("", snapshot.failure.why if snapshot.failure else "")
        return
    state = snapshot.state.value
    status = status_with_reasons(state.node.status, state.node.reasons)
    rate = "" if (per_s := _rate(state, earlier)) is None else f", {per_s:.1f} requests/s"
    yield labelled("Node", name, "  ", *status, f", up {values.age(state.node.uptime_s)}{rate}")
    yield from state_lines(state)
    yield from incident_line(state)


def _row(snapshot: NodeSnapshot, earlier: State | None) -> list[Part]:
    start: list[Part] = [snapshot.address.label, values.styled_status(snapshot.status)]
    if snapshot.state is None:
        return [*start, *[values.UNKNOWN] * (len(_HEADER) - len(start))]
    state, totals = snapshot.state.value, snapshot.state.value.totals
    failed = (
        totals["failed"] + totals["timed_out"] if {"failed", "timed_out"} <= {*totals} else None
    )
    # If the engine reports no queue length, the admission queue is only a lower bound.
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


def _notes(snapshot: NodeSnapshot) -> Iterator[Part]:
    if snapshot.failure is not None:
        yield snapshot.failure.why, "red"
    if snapshot.state is None:
        return
    state = snapshot.state.value
    if set(state.node.reasons) - {state.node.status}:
        yield line("is ", *status_with_reasons(state.node.status, state.node.reasons))
    for device in state.devices:
        if not device.is_healthy:
            status = status_with_reasons(device.status or "unknown", device.reasons)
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


def _merge(snapshots: Sequence[NodeSnapshot], limit: int) -> TimelinesWithNode:
    merged: dict[str, list[tuple[Timeline, str | None]]] = {}
    for snapshot in snapshots:
        label = snapshot.address.label if len(snapshots) > 1 else None
        for name, listed in snapshot.requests.items():
            merged.setdefault(name, []).extend((timeline.value, label) for timeline in listed)
    for name, placed in merged.items():
        field = "duration_s" if name in ("in_flight", "slowest") else "received_at"
        placed.sort(key=lambda entry: getattr(entry[0], field) or 0, reverse=True)
        del placed[limit:]
    return merged
