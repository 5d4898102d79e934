"""Finds one request in a journal or an incident, by any of its three ids."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from inferpulse.schema.catalogue import OUTCOME_KINDS
from inferpulse_app.records.journal import JournalEntry, parse_entry
from inferpulse_app.records.rebuild import rebuild
from inferpulse_app.records.request_filter import RequestFilter
from inferpulse_app.records.request_lists import MAX_LISTED, FoundRequest, best_first
from inferpulse_app.records.schema import Incident, Parsed, Timeline, parse

MAX_EVENTS = 2000


def find_in_incident(
    incident: Parsed[Incident], any_id: str, wanted: RequestFilter
) -> FoundRequest | None:
    """Searches the affected requests first, then the events before the incident."""
    affected = timelines_of(incident, wanted)
    named = (t for t in affected if any_id in (t.value.id, t.value.client_id, t.value.response_id))
    if found := best_first(named, any_id):
        return FoundRequest(found[0], found[1:])
    earlier = find_in_lines(list(_valid_entries(incident)), any_id, wanted)
    if earlier is not None:
        earlier.timeline.value.node = incident.value.node
    return earlier


def timelines_of(incident: Parsed[Incident], wanted: RequestFilter) -> list[Parsed[Timeline]]:
    pairs = zip(incident.value.requests, incident.raw.get("requests", ()), strict=True)
    return [Parsed(timeline, raw) for timeline, raw in pairs if wanted.matches(timeline)]


def find_in_lines(
    lines: Iterable[JournalEntry], any_id: str, wanted: RequestFilter
) -> FoundRequest | None:
    """As on a node, our id wins and a reused one gives the newest. May read `lines` twice."""
    by_our_id, by_other_id = _RequestEvents(any_id), _RequestEvents(None)
    newest, from_receipt = -1.0, False
    # The receipt of each request with that id, until its outcome takes its place.
    attempts: dict[str | None, JournalEntry] = {}
    for line in lines:
        request_id, received_at = line.event.request_id, _receipt_time_if_named(line, any_id)
        if received_at is not None and request_id and wanted.allows(received_at, line.data.tenant):
            if line.timeline or request_id not in attempts:
                attempts[request_id] = line
            if len(attempts) > MAX_LISTED:
                del attempts[next(iter(attempts))]
            if received_at >= newest and request_id != by_other_id.id:
                by_other_id, newest = _RequestEvents(request_id), received_at
                from_receipt = not line.timeline
        by_our_id.offer(line)
        by_other_id.offer(line)
    if by_our_id.lines or by_other_id.id is None:
        found = by_our_id.timeline()
        return FoundRequest(found, []) if found and wanted.matches(found.value) else None
    if not from_receipt:
        # A response's id appears only with the outcome, when its events have gone by.
        by_other_id = _RequestEvents(by_other_id.id)
        for line in lines:
            by_other_id.offer(line)
    attempts.pop(by_other_id.id, None)
    others = (line.timeline or rebuild([line], with_phases=False) for line in attempts.values())
    found = by_other_id.timeline()
    return found and FoundRequest(found, best_first(others, any_id))


def _receipt_time_if_named(line: JournalEntry, any_id: str) -> float | None:
    if line.event.kind == "request_received" and line.data.client_id == any_id:
        return line.event.time
    saved = line.timeline.value if line.timeline else None
    if saved is not None and any_id in (saved.client_id, saved.response_id):
        return saved.received_at or line.event.time
    return None


def _valid_entries(incident: Parsed[Incident]) -> Iterator[JournalEntry]:
    for raw in incident.raw.get("events", ()):
        with suppress(msgspec.ValidationError):
            yield parse_entry(raw)


class _RequestEvents:
    def __init__(self, request_id: str | None) -> None:
        self.id = request_id
        self.lines: list[JournalEntry] = []
        self._omitted = 0

    def offer(self, line: JournalEntry) -> None:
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
