"""Keeps one record of each serious fault, with the requests that it affected.

The file is written at once, since the process may be about to die, and again as more is learnt.
"""

import atexit
import itertools
import socket
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import msgspec

from inferpulse.common.notices import Notices
from inferpulse.common.state_dir import open_state_dir
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.requests.store import RequestStore
from inferpulse.companion.analysis.steps.attribution import Attribution
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.incident_files import (
    MAX_EVENTS,
    MAX_INCIDENTS,
    MAX_REQUESTS,
    IncidentFolder,
    incident_id,
)
from inferpulse.companion.store.incident_summary import (
    CAUSES,
    FATAL_KINDS,
    UNCLEAN_STOP,
    is_fatal,
    primary_trigger,
    summarize,
    summarize_unclean_stop,
)
from inferpulse.schema.codes import Condition
from inferpulse.schema.event import Event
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
STATUS_WAIT_S = 1.0
_STALLS: dict[str, Condition] = {
    "node_unavailable": "engine_stalled",
    "node_degraded": "streams_stalled",
}
_LISTED_FIELDS = ("id", "time", "cause", "summary")


class Listener(Protocol):
    def note_incident(self, incident: dict[str, Any]) -> None: ...
    def note_restart(self) -> None: ...


@dataclass(slots=True, eq=False)
class _Incident:
    id: str
    time: float
    opened_at: float
    # The node and the recent events, as they were just after the first trigger.
    context: dict[str, Any] | None = None
    # An unclean stop has these in place of triggers.
    stopped_pids: list[int] = field(default_factory=list)
    triggers: list[Event] = field(default_factory=list)
    records: dict[str, Record] = field(default_factory=dict)
    # At any of its triggers.
    in_flight: int = 0
    first_failed_request: str | None = None
    has_recovered: bool = False
    is_told: bool = False
    written: object = None

    @property
    def is_due(self) -> bool:
        return self.context is not None and self.written != self.revision

    @property
    def revision(self) -> tuple[int, int]:
        return len(self.triggers) + len(self.stopped_pids), sum(
            r.outcome is not None for r in self.records.values()
        )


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
        listener: Listener,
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
        self._listener = listener
        # A fault has come after which the node cannot go on.
        self._is_fatal = False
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
            if path in unreported and incident.get("node_id") != self._node.id:
                unreported_entries.append(entry)
                self._tell_of_previous(incident, entry)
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

    def note_status(self) -> None:
        """A worker's status has come, which shows what the latest faults did to the node."""
        if waiting := [incident for incident in self._recent if incident.context is None]:
            for incident in waiting:
                incident.context = self._describe()
                # Another worker's latest requests may be in that, and not yet among the facts.
                state = incident.context["state"]
                incident.in_flight = max(incident.in_flight, state["in_flight"] if state else 0)
            self.update()

    def note_unclean_stop(self, pid: int, records: list[Record]) -> None:
        """A worker has ended without stopping. Those that end together share an incident, and
        there is none if a fault has explained the end already."""
        now, last = self._bus.clock.monotonic(), self._recent[-1] if self._recent else None
        if self._is_fatal:
            return
        if last is None or not last.stopped_pids or now - last.opened_at >= TOGETHER_S:
            last = self._open(self._bus.now())
            last.context = self._describe()
        last.stopped_pids.append(pid)
        last.in_flight += len(records)
        last.records.update((one.id, one) for one in records[: MAX_REQUESTS - len(last.records)])
        self.update()

    def update(self, *, is_last: bool = False) -> None:
        """Write what has changed, such as the outcomes of the requests that were in flight."""
        with self._lock:
            now = self._bus.clock.monotonic()
            self._recent = [
                incident
                for incident in self._recent[-MAX_INCIDENTS:]
                if incident.written != incident.revision
                or now - incident.opened_at < MERGE_WINDOW_S
            ]
            for incident in self._recent:
                if incident.context is None and (
                    is_last or now - incident.opened_at >= STATUS_WAIT_S
                ):
                    incident.context = self._describe()
            if self._writer is None and any(incident.is_due for incident in self._recent):
                writer = threading.Thread(
                    target=self._write_all, name="inferpulse-incident", daemon=True
                )
                writer.start()
                self._writer = writer
                # A daemon, so that a hung disk cannot hold up exit; exit waits briefly for it.
                atexit.register(writer.join, FLUSH_S)

    def flush(self, timeout: float = FLUSH_S) -> None:
        self.update(is_last=True)
        if (writer := self._writer) is not None:
            writer.join(timeout)

    def _tell_of_previous(self, incident: dict[str, Any], entry: dict[str, Any]) -> None:
        was_killed = entry["cause"] == UNCLEAN_STOP
        # With no state, it was made from history: no companion lived to tell it.
        if was_killed and incident.get("state") is None:
            self._listener.note_incident(entry)
        ended_it = was_killed or is_fatal(incident.get("triggers"), since=0)
        if ended_it and entry["node"] == self._node.name:
            self._listener.note_restart()

    def _on_status(self, event: Event) -> None:
        before, self._stalls = (
            self._stalls,
            set(_STALLS.values()) & set(event.data.get("reasons", ())),
        )
        # Each cause is also the name of the condition that it raises.
        if {*CAUSES.values()}.isdisjoint(event.data.get("reasons", ())):
            for incident in self._recent:
                incident.has_recovered = True
        self._is_fatal &= event.kind != "node_accepting_requests"
        stall = _STALLS.get(event.kind)
        if stall is not None and stall in self._stalls - before:
            self._on_fault(event)

    def _on_compute_failure(self, event: Event) -> None:
        if event.data["trigger"] == "context_lost":
            self._on_fault(event)

    def _on_fault(self, event: Event) -> None:
        now = self._bus.clock.monotonic()
        self._is_fatal |= event.kind in FATAL_KINDS
        if self._bus.is_replaying:  # an earlier companion has written it
            return
        incident = self._incident_to_join(event, now) or self._open(event.time)
        kinds = {trigger.kind for trigger in incident.triggers}
        if len(incident.triggers) >= MAX_TRIGGERS and event.kind in kinds:
            return
        incident.triggers.append(event)
        in_flight = self._store.in_flight()
        struck = len(incident.records.keys() | {record.id for record in in_flight})
        incident.in_flight = max(incident.in_flight, struck)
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
        recent = [i for i in self._recent if i.triggers and now - i.opened_at < MERGE_WINDOW_S]
        if recent and not (last := recent[-1]).has_recovered:
            kinds = {trigger.kind for trigger in last.triggers}
            # A stall explains nothing, so it is not the cause of a later death.
            follows = fault.kind in kinds or (fault.kind in _DEATHS and kinds - _STALLS.keys())
            if follows or now - last.opened_at < TOGETHER_S:
                return last
        repeats = [one for one in recent if one.triggers[0].kind == fault.kind]
        return repeats[-1] if len(repeats) >= MAX_REPEATS else None

    def _open(self, time: float) -> _Incident:
        name = incident_id(time, self._bus.instance, [earlier.id for earlier in self._recent])
        self._recent.append(incident := _Incident(name, time, self._bus.clock.monotonic()))
        return incident

    def _describe(self) -> dict[str, Any]:
        return {**self._describe_node(), "events": self._bus.replay().events[-MAX_EVENTS:]}

    def _write_all(self) -> None:
        while True:
            with self._lock:
                incident = next((i for i in self._recent if i.is_due), None)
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
        time, cause, pids = incident.time, UNCLEAN_STOP, sorted(incident.stopped_pids)
        if triggers:
            time, cause = primary_trigger(triggers).time, CAUSES[primary_trigger(triggers).kind]
        timelines = self._attribution.timelines(records, with_events=True, wait=False)
        content = {
            "id": incident.id,
            "time": time,
            "cause": cause,
            "summary": summarize(triggers, incident.in_flight)
            if triggers
            else summarize_unclean_stop(pids, incident.in_flight),
            "version": __version__,
            "instance": self._bus.instance,
            "node": self._node.name,
            "node_id": self._node.id,
            "host": socket.gethostname(),
            "triggers": triggers,
            "in_flight": incident.in_flight,
            "first_failed_request": incident.first_failed_request,
            "requests": msgspec.to_builtins(timelines),
            **(incident.context or {}),
            **({"pid": pids[0]} if pids else {}),
        }
        if not incident.is_told:  # whether or not the disk takes it
            incident.is_told = True
            self._listener.note_incident(content)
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
