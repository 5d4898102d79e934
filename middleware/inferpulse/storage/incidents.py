"""Keeps one record of each serious fault, with the requests that it affected.

The file is written at once, since the process may be about to die, and again as more is learnt.
"""

import atexit
import itertools
import os
import socket
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from inferpulse.events.bus import Bus
from inferpulse.events.codes import Condition
from inferpulse.events.event import Event
from inferpulse.events.identity import NodeIdentity
from inferpulse.events.notices import Notices
from inferpulse.requests.record import Record
from inferpulse.requests.store import RequestStore
from inferpulse.steps.attribution import Attribution
from inferpulse.storage.incident_files import (
    MAX_EVENTS,
    MAX_INCIDENTS,
    MAX_REQUESTS,
    IncidentFolder,
    incident_id,
)
from inferpulse.storage.incident_summary import CAUSES, primary_trigger, summarize
from inferpulse.storage.state_dir import open_state_dir
from inferpulse.version import __version__

# Until the node has recovered, a repeat of a fault, or a death that follows it, joins its incident
# for this long. Any other fault joins it only if they came together.
MERGE_WINDOW_S = 30.0
TOGETHER_S = 5.0
# A fault that keeps coming back must not push all others out of the folder.
MAX_REPEATS = 3
_DEATHS = ("fatal_native_failure", "backend_initialization_failed")
MAX_TRIGGERS = 32
FLUSH_S = 2.0
_STALLS: dict[str, Condition] = {
    "node_unavailable": "engine_stalled",
    "node_degraded": "streams_stalled",
}
_LISTED_FIELDS = ("id", "time", "cause", "summary")


@dataclass(slots=True, eq=False)
class _Incident:
    id: str
    opened_at: float
    # The node and the recent events, as they were at the first trigger.
    context: dict[str, Any]
    triggers: list[Event] = field(default_factory=list)
    records: dict[str, Record] = field(default_factory=dict)
    # Of the whole node, at any of its triggers. `records` are this worker's.
    in_flight: int = 0
    first_failed_request: str | None = None
    has_recovered: bool = False
    written: object = None

    @property
    def revision(self) -> tuple[int, int]:
        return len(self.triggers), sum(r.outcome is not None for r in self.records.values())


class Incidents:
    def __init__(
        self,
        bus: Bus,
        lock: threading.RLock,
        node: NodeIdentity,
        notices: Notices,
        store: RequestStore,
        attribution: Attribution,
        state_dir: Path | None,
        describe_node: Callable[[], dict[str, Any]],
        holds_here: Callable[[Condition], bool],
    ) -> None:
        # By id: those on disk at start-up, and ours.
        self.listed: dict[str, dict[str, Any]] = {}
        self._bus = bus
        self._lock = lock
        self._node = node
        self._notices = notices
        self._store = store
        self._attribution = attribution
        self._state_dir = state_dir
        self._describe_node = describe_node
        self._holds_here = holds_here
        self._recent: list[_Incident] = []
        self._stalls: set[Condition] = set()
        self._writer: threading.Thread | None = None
        bus.consume(CAUSES.keys() - {*_STALLS, "compute_failure"}, self._on_fault)
        bus.consume(["compute_failure"], self._on_compute_failure)
        bus.consume([*_STALLS, "node_accepting_requests"], self._on_status)

    def load_previous(self, just_written: Iterable[Path] = ()) -> None:
        """List what earlier processes left, and warn of what no start-up has reported. One that
        was written just now may be older than the last that was reported. Blocks."""
        try:
            folder = self._open_folder()
        except OSError:
            return  # the error is reported if an incident has to be written
        unreported, unreported_entries = {*folder.take_unreported(), *just_written}, []
        for path, incident in folder.read_all():
            if incident.get("instance") == self._bus.instance:
                continue
            try:
                entry = self._list(incident, path)
            except (KeyError, TypeError, AttributeError):
                continue
            if path in unreported:
                unreported_entries.append(entry)
        if unreported_entries:
            more = (
                f" ({len(unreported_entries) - 1} more are beside it)"
                if len(unreported_entries) > 1
                else ""
            )
            summary, where = unreported_entries[-1]["summary"], unreported_entries[-1]["path"]
            message = f"an earlier run had an incident: {summary} See {where}{more}"
            self._notices.clear("previous_incident", "node")
            self._notices.warn("previous_incident", message, "node")

    def add_from_peers(self, entries: Iterable[dict[str, Any]]) -> None:
        """List what other workers have written."""
        theirs = {e["id"]: e for e in entries if not e["id"].endswith(self._bus.instance)}
        with self._lock:
            self.listed = _newest({**self.listed, **theirs})

    def update(self) -> None:
        """Write what has changed, such as the outcomes of the requests that were in flight."""
        with self._lock:
            now = self._bus.clock.monotonic()
            self._recent = [
                incident
                for incident in self._recent[-MAX_INCIDENTS:]
                if incident.written != incident.revision
                or now - incident.opened_at < MERGE_WINDOW_S
            ]
            if self._writer is None and any(i.written != i.revision for i in self._recent):
                writer = threading.Thread(
                    target=self._write_all, name="inferpulse-incident", daemon=True
                )
                writer.start()
                self._writer = writer
                # A daemon, so that a hung disk cannot hold up exit; exit waits briefly for it.
                atexit.register(writer.join, FLUSH_S)

    def flush(self, timeout: float = FLUSH_S) -> None:
        self.update()
        if (writer := self._writer) is not None:
            writer.join(timeout)

    def _on_status(self, event: Event) -> None:
        before, self._stalls = (
            self._stalls,
            set(_STALLS.values()) & set(event.data.get("reasons", ())),
        )
        # Each cause is also the name of the condition that it raises.
        if {*CAUSES.values()}.isdisjoint(event.data.get("reasons", ())):
            for incident in self._recent:
                incident.has_recovered = True
        stall = _STALLS.get(event.kind)
        # Another worker's stall is that worker's to record: it has the requests.
        if stall is not None and stall in self._stalls - before and self._holds_here(stall):
            self._on_fault(event)

    def _on_compute_failure(self, event: Event) -> None:
        if event.data["trigger"] == "context_lost":
            self._on_fault(event)

    def _on_fault(self, event: Event) -> None:
        now = self._bus.clock.monotonic()
        if (incident := self._incident_to_join(event, now)) is None:
            context = {**self._describe_node(), "events": self._bus.replay().events[-MAX_EVENTS:]}
            taken = [earlier.id for earlier in self._recent]
            incident = _Incident(incident_id(event.time, self._bus.instance, taken), now, context)
            self._recent.append(incident)
        kinds = {trigger.kind for trigger in incident.triggers}
        if len(incident.triggers) >= MAX_TRIGGERS and event.kind in kinds:
            return
        incident.triggers.append(event)
        in_flight = self._store.in_flight()
        struck = len(incident.records.keys() | {record.id for record in in_flight})
        incident.in_flight = max(incident.in_flight, struck, self._node_count(incident))
        if first := event.data.get("first_failed_request"):
            incident.first_failed_request = first
            # It has ended by now, and comes first so that the limit cannot leave it out.
            if (ended := self._store.find(first)) is not None:
                kept = list({ended.id: ended, **incident.records}.items())[:MAX_REQUESTS]
                incident.records = dict(kept)
        fresh = ((record.id, record) for record in in_flight if record.id not in incident.records)
        incident.records.update(list(itertools.islice(fresh, MAX_REQUESTS - len(incident.records))))
        self.update()

    def _incident_to_join(self, fault: Event, now: float) -> _Incident | None:
        recent = [one for one in self._recent if now - one.opened_at < MERGE_WINDOW_S]
        if recent and not (last := recent[-1]).has_recovered:
            kinds = {trigger.kind for trigger in last.triggers}
            # A stall explains nothing, so it is not the cause of a later death.
            follows = fault.kind in kinds or (fault.kind in _DEATHS and kinds - _STALLS.keys())
            if follows or now - last.opened_at < TOGETHER_S:
                return last
        repeats = [one for one in recent if one.triggers[0].kind == fault.kind]
        return repeats[-1] if len(repeats) >= MAX_REPEATS else None

    def _node_count(self, incident: _Incident) -> int:
        """The requests in flight in all workers, at the newest trigger."""
        state = incident.context["state"]
        if len(incident.triggers) > 1 and len(state["workers"]) > 1:
            state = self._describe_node()["state"]
        return int(state["in_flight"])

    def _write_all(self) -> None:
        while True:
            with self._lock:
                incident = next((i for i in self._recent if i.written != i.revision), None)
                if incident is None:
                    self._writer = None
                    atexit.unregister(threading.current_thread().join)
                    return
                incident.written = incident.revision
                triggers, records = list(incident.triggers), list(incident.records.values())
            try:
                self._write(incident, triggers, records)
            except OSError as error:
                self._notices.warn(
                    "incidents", f"an incident could not be written: {error}", "export"
                )
            except Exception as error:
                self._bus.errors.note("incidents", error)

    def _write(self, incident: _Incident, triggers: list[Event], records: list[Record]) -> None:
        content = {
            "id": incident.id,
            "time": primary_trigger(triggers).time,
            "cause": CAUSES[primary_trigger(triggers).kind],
            "summary": summarize(triggers, incident.in_flight),
            "version": __version__,
            "instance": self._bus.instance,
            "node": self._node.name,
            "node_id": self._node.id,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "triggers": triggers,
            "in_flight": incident.in_flight,
            "first_failed_request": incident.first_failed_request,
            "requests": self._attribution.timelines(records, with_events=True, wait=False),
            **incident.context,
        }
        self._list(content, self._open_folder().write(content))
        self._notices.clear("incidents", "export")

    def _open_folder(self) -> IncidentFolder:
        return IncidentFolder(open_state_dir(self._state_dir))

    def _list(self, incident: dict[str, Any], path: Path) -> dict[str, Any]:
        ended = sum(one.get("outcome") is not None for one in incident.get("requests", ()))
        entry = {
            **{name: incident[name] for name in _LISTED_FIELDS},
            # The first release named only the host.
            "node": incident.get("node", incident.get("host")),
            "node_id": incident.get("node_id"),
            "revision": len(incident.get("triggers", ())) + ended,
            "path": str(path),
        }
        with self._lock:
            self.listed = _newest({**self.listed, str(entry["id"]): entry})
        return entry


def _newest(entries: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return dict(sorted(entries.items())[-MAX_INCIDENTS:])
