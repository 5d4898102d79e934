"""Finds one request in a journal or an incident, by any of its three ids."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from inferpulse.events.catalogue import OUTCOME_KINDS
from inferpulse_app.records.journal import Line, check_line
from inferpulse_app.records.rebuild import rebuild
from inferpulse_app.records.shapes import Incident, Parsed, Timeline, parse

MAX_EVENTS = 2000


def find_in_incident(incident: Parsed[Incident], any_id: str) -> Parsed[Timeline] | None:
    """Among the requests that it struck, or else in the events that led up to it."""
    struck = timelines_of(incident)
    ours = [found for found in struck if found.value.id == any_id]
    theirs = [f for f in struck if any_id in (f.value.client_id, f.value.response_id)]
    if ours or theirs:
        return max(ours or theirs, key=lambda found: found.value.received_at or 0)
    return find_in_lines(list(_checked(incident)), any_id)


def timelines_of(incident: Parsed[Incident]) -> list[Parsed[Timeline]]:
    pairs = zip(incident.value.requests, incident.raw.get("requests", ()), strict=True)
    return [Parsed(timeline, raw) for timeline, raw in pairs]


def find_in_lines(lines: Iterable[Line], any_id: str) -> Parsed[Timeline] | None:
    """As on a node, our id wins and a reused one gives the newest. May read `lines` twice."""
    ours, theirs = _Collected(any_id), _Collected(None)
    newest, from_receipt = -1.0, False
    for line in lines:
        request_id, received_at = line.event.request_id, _receipt_time_if_named(line, any_id)
        if received_at is not None and received_at >= newest and request_id != theirs.id:
            theirs, newest, from_receipt = _Collected(request_id), received_at, not line.timeline
        ours.offer(line)
        theirs.offer(line)
    if ours.lines or theirs.id is None:
        return ours.timeline()
    # A response's id appears only with the outcome, when its events have gone by.
    return theirs.timeline() if from_receipt else find_in_lines(lines, theirs.id)


def _receipt_time_if_named(line: Line, any_id: str) -> float | None:
    if line.event.kind == "request_received" and line.data.client_id == any_id:
        return line.event.time
    saved = line.timeline.value if line.timeline else None
    if saved is not None and any_id in (saved.client_id, saved.response_id):
        return saved.received_at or line.event.time
    return None


def _checked(incident: Parsed[Incident]) -> Iterator[Line]:
    for raw in incident.raw.get("events", ()):
        with suppress(msgspec.ValidationError):
            yield check_line(raw)


class _Collected:
    def __init__(self, request_id: str | None) -> None:
        self.id = request_id
        self.lines: list[Line] = []
        self._omitted = 0

    def offer(self, line: Line) -> None:
        if self.id is None or line.event.request_id != self.id:
            return
        if len(self.lines) >= MAX_EVENTS:
            # The first ones and the latest are kept, and always the outcome.
            self._omitted += 1
            if self.lines[-1].event.kind in OUTCOME_KINDS:
                return
            self.lines.pop()
        self.lines.append(line)

    def timeline(self) -> Parsed[Timeline] | None:
        if not self.lines:
            return None
        lines = sorted(self.lines, key=lambda line: line.event.seq)
        found = next((line.timeline for line in lines if line.timeline), None) or rebuild(lines)
        events = [{k: v for k, v in line.raw.items() if k != "timeline"} for line in lines]
        return parse({**found.raw, "events": events, "omitted_events": self._omitted}, Timeline)
