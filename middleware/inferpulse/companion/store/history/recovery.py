"""Turns what a process left when it ended without stopping into an incident. It blocks."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from inferpulse.companion.store.history.database import connect, select, strings
from inferpulse.companion.store.history.folder import HistoryFolder
from inferpulse.companion.store.history.lookups import select_timelines
from inferpulse.companion.store.history.node_events import decode_event, without_repeats
from inferpulse.companion.store.history.reader import EVERY_ROW, Reader
from inferpulse.companion.store.history.runs import FoundRun, find_runs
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
from inferpulse.companion.store.saved_files import FormatError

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
                _close_rows_in_flight(folder, found, keep=not was_replaced)
                found.path.unlink(missing_ok=True)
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
    reader, requests, events, is_whole = Reader(folder), [], [], True
    for found in dead:
        is_whole &= not found.run.is_behind
        if found.run.segment is not None:
            left = reader.read(_segment_of(folder, found), _left_in_segment, found)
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
    in_flight = len(requests) if is_whole else None
    return {
        "id": incident_id(last.seen_at, run.instance, taken),
        "time": last.seen_at,
        "cause": UNCLEAN_STOP,
        "summary": summarize_unclean_stop(sorted(found.run.pid for found in dead), in_flight),
        **{name: getattr(run, name) for name in ("version", "instance", "node", "node_id")},
        "host": run.host,
        "pid": run.pid,
        "triggers": [],
        "in_flight": in_flight,
        "first_failed_request": None,
        "requests": sorted(requests, key=lambda one: one["received_at"])[:MAX_REQUESTS],
        "state": None,
        "device_history": {},
        "events": without_repeats(events)[-MAX_EVENTS:],
    }


def _left_in_segment(db: sqlite3.Connection, found: FoundRun) -> tuple[list[Any], list[Any]]:
    own = "node = (SELECT max(number) FROM nodes WHERE id = :id)"
    rest = f"FROM events WHERE {own} ORDER BY time DESC LIMIT {MAX_EVENTS}"
    events = select(db, strings("event"), rest, {"id": found.run.node_id})
    requests = select_timelines(db, "in_flight", EVERY_ROW, "")
    return requests, [decode_event(event) for (event,) in events]


def _close_rows_in_flight(folder: HistoryFolder, found: FoundRun, *, keep: bool) -> None:
    if found.run.segment is not None:
        path = _segment_of(folder, found)
        unusable = FileNotFoundError, PermissionError, FormatError
        with suppress(*unusable), connect(path, write=True) as db:
            if keep:
                db.execute("INSERT INTO requests SELECT * FROM in_flight")
            db.execute("DELETE FROM in_flight")


def _segment_of(folder: HistoryFolder, found: FoundRun) -> Path:
    return folder.path / Path(found.run.segment or "").name
