"""Turns what a process left when it ended without stopping into an incident. It blocks."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from inferpulse.companion.store.history.folder import HistoryFolder
from inferpulse.companion.store.history.runs import FoundRun, delete_run, find_runs
from inferpulse.companion.store.history.segment import close_in_flight, read_in_flight
from inferpulse.companion.store.incident_files import (
    MAX_EVENTS,
    MAX_REQUESTS,
    IncidentFolder,
    incident_id,
)
from inferpulse.companion.store.incident_summary import (
    UNCLEAN_STOP,
    is_fatal,
    summarize_unclean_stop,
)
from inferpulse.companion.store.query.reader import Reader, Tables
from inferpulse.companion.store.query.summary import read_events
from inferpulse.companion.store.rows import timeline_from
from inferpulse.companion.store.saved_files import FormatError
from inferpulse.schema.summary import without_repeats
from inferpulse.schema.timeline import SavedEvent, Timeline

Incident = dict[str, Any]


def record_unclean_stops(
    folder: HistoryFolder, incidents: IncidentFolder, own_node: str | None = None
) -> list[Path]:
    """The incidents' files. A run of `own_node` is a companion that has been replaced, whose
    requests go on. Raises one of `FILE_ERRORS`, and can then be tried again."""
    if all(found.is_alive for found in find_runs(folder)):
        return []
    written = []
    with folder.locked():
        for dead in _dead_by_server(folder):
            was_replaced = dead[0].run.node_id == own_node
            if not was_replaced and (incident := _incident_of(folder, dead, incidents)) is not None:
                written.append(incidents.write(incident))
            for found in dead:
                if found.run.segment is not None:
                    with suppress(FileNotFoundError, PermissionError, FormatError):
                        close_in_flight(folder.segment(found.run.segment), keep=not was_replaced)
                delete_run(found.path)
    return written


def unrecorded_stops(folder: HistoryFolder, incidents: IncidentFolder) -> list[Incident]:
    """What the next start will record. It changes nothing."""
    found = (_incident_of(folder, dead, incidents) for dead in _dead_by_server(folder))
    return sorted(filter(None, found), key=lambda incident: incident["time"])


def _dead_by_server(folder: HistoryFolder) -> Iterable[list[FoundRun]]:
    dead = defaultdict(list)
    for found in find_runs(folder):
        if not found.is_alive:
            dead[found.run.node_id].append(found)
    return dead.values()


def _incident_of(
    folder: HistoryFolder, dead: list[FoundRun], incidents: IncidentFolder
) -> Incident | None:
    """One for all the workers of a server, unless one of them recorded why it had to end."""
    last = max(dead, key=lambda found: found.seen_at)
    run = last.run
    requests, events, is_whole = list[Timeline](), list[SavedEvent](), True
    for found in dead:
        is_whole &= not found.run.is_behind
        if found.run.segment is not None:
            left = _left_in(folder.segment(found.run.segment), run.node_id)
            is_whole &= left is not None
            requests += left[0] if left else []
            events += left[1] if left else []
    # A fault after which it took requests again was not fatal.
    was_well = [event.time for event in events if event.kind == "node_accepting_requests"]
    since = max([min(found.run.started_at for found in dead), *was_well])
    taken = []
    for _, earlier in incidents.read_all():
        if earlier.get("node_id") == run.node_id and is_fatal(earlier.get("triggers"), since=since):
            return None
        # With the same cause and process it is this one, from an earlier try.
        if (earlier.get("cause"), earlier.get("pid")) != (UNCLEAN_STOP, run.pid):
            taken.append(earlier.get("id"))
    requests.sort(key=lambda one: one.received_at or 0)
    in_flight = len(requests) if is_whole else None
    return {
        "id": incident_id(last.seen_at, last.instance, taken),
        "time": last.seen_at,
        "cause": UNCLEAN_STOP,
        "summary": summarize_unclean_stop(sorted(found.run.pid for found in dead), in_flight),
        "instance": last.instance,
        **{name: getattr(run, name) for name in ("version", "node", "node_id")},
        "host": run.host,
        "pid": run.pid,
        "triggers": [],
        "in_flight": in_flight,
        "first_failed_request": None,
        "requests": msgspec.to_builtins(requests[:MAX_REQUESTS]),
        "state": None,
        "device_history": {},
        "events": msgspec.to_builtins(without_repeats(events)[-MAX_EVENTS:]),
    }


def _left_in(segment: Path, node_id: str) -> tuple[list[Timeline], list[SavedEvent]] | None:
    reader = Reader()
    with reader.guarding(segment):
        rows = read_in_flight(segment)
        with Tables(segment).opened() as db:
            events = read_events(db, reader.runs(node_id), MAX_EVENTS)
            return list(map(timeline_from, rows)), [event for _, event in events]
    return None
