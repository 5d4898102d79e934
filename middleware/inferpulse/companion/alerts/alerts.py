"""Decides which messages are due: one when a problem begins, and one when it has cleared."""

import threading
import time
from datetime import UTC, datetime
from typing import Any

from inferpulse.common.notices import Notices
from inferpulse.companion.alerts import burning
from inferpulse.companion.alerts.sending import Outbox, name_of
from inferpulse.companion.analysis.node_events import NodeEvents
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.events.exporter_health import ExporterHealth
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.planning import slowdown
from inferpulse.companion.restorable import Restorable
from inferpulse.config import Config
from inferpulse.schema.event import Event

# So that an incident which explains it comes first, and the two are one message.
UNREADY_FOR_S = 2.0
# Of each kind of problem, this many are told at once, and then one in each interval.
BURST = 5
INTERVAL_S = 300.0
# By the key of each warning that is told: what is said when it clears.
_WARNINGS = {
    burning.KEY: "targets are no longer being missed at that rate",
    slowdown.KEY: "the engine is no longer seen to be slower",
}
_ASKED_FOR = ("draining", "starting", "engine_asleep")


class Alerts(Restorable):
    SAVED = ("_has_served", "_unready", "_told", "_spent_until")

    def __init__(
        self,
        config: Config,
        bus: Bus,
        lock: threading.RLock,
        node: NodeIdentity,
        node_events: NodeEvents,
        notices: Notices,
        health: ExporterHealth,
    ) -> None:
        self._now, self._unix = bus.clock.monotonic, bus.now
        self._lock, self._node, self._node_events, self._notices = lock, node, node_events, notices
        self._outboxes = [
            Outbox(name_of(place), url.get_secret_value(), health)
            for place, url in enumerate(config.alert_url)
        ]
        self._has_served = False
        # Since when, and why.
        self._unready: tuple[float, list[str]] | None = None
        # The problems whose clearing is still to be told: `incident`, `unready`, or a warning.
        self._told: set[str] = set()
        # By kind of problem: when all that has been told of it will have been paid off.
        self._spent_until: dict[str, float] = {}
        # The newest that has not been told, and how many have not.
        self._incident, self._untold_incidents = "", 0
        if self._outboxes:
            kinds = "node_accepting_requests", "node_degraded", "node_unavailable"
            bus.consume(kinds, self._on_status)

    def note_incident(self, incident: dict[str, Any]) -> None:
        """Once for each, from any thread. It may be of an earlier run, or of another node."""
        node = incident.get("node")
        where = f" on {node}" if node not in (None, self._node.name) else ""
        with self._lock:
            self._incident = (
                f"incident{where} at {_utc(incident['time'])}: {incident['summary']} "
                f"`inferpulse report` has the details, as {incident['id']}"
            )
            self._untold_incidents += 1
            self._tell_incident()

    def note_restart(self) -> None:
        """The last run of this node ended in an incident, which is over once this one serves."""
        with self._lock:
            self._told.add("incident")

    def tick(self) -> None:
        with self._lock:
            self._tell_incident()
            if self._unready and self._now() - self._unready[0] >= UNREADY_FOR_S:
                self._tell_unready()
            health = self._node_events.health
            is_back = health.ready if "unready" in self._told else health.status == "accepting"
            if is_back and self._told & {"incident", "unready"}:
                self._told -= {"incident", "unready"}
                self._send("resolved: it is serving again")
            for key, cleared in _WARNINGS.items():
                warning = self._notices.warnings.get(key)
                if warning is None and key in self._told:
                    self._told.remove(key)
                    self._send(f"resolved: {cleared} ({key})")
                elif warning is not None and key not in self._told and self._may_tell(key):
                    self._told.add(key)
                    self._send(f"{warning} ({key})")

    def close(self, timeout: float) -> None:
        """A node's last words are never held back. Blocks until they are sent, or that long."""
        deadline = time.monotonic() + timeout
        with self._lock:
            self._spent_until.clear()
            self._tell_incident()
            self._tell_unready()
        for outbox in self._outboxes:
            outbox.close()
        for outbox in self._outboxes:
            outbox.join(max(deadline - time.monotonic(), 0))

    def _on_status(self, event: Event) -> None:
        reasons = event.data.get("reasons", ())
        faults = [reason for reason in reasons if reason not in _ASKED_FOR]
        if event.kind != "node_unavailable":
            self._has_served, self._unready = True, None
        elif not faults:
            self._unready = None
        elif self._has_served and "draining" not in reasons:
            self._unready = self._unready[0] if self._unready else self._now(), faults

    def _tell_incident(self) -> None:
        if not (self._untold_incidents and self._may_tell("incident")):
            return
        text = self._incident
        if more := self._untold_incidents - 1:
            text += f". {more} more came before it, too fast to be told"
        if self._unready is not None:
            self._told.add("unready")
            text += f". The node is unready ({', '.join(self._unready[1])})"
        elif self._node_events.health.status != "accepting":
            self._told.add("incident")
        self._untold_incidents = 0
        self._send(text)

    def _tell_unready(self) -> None:
        if self._unready and "unready" not in self._told and self._may_tell("unready"):
            self._told.add("unready")
            since = _utc(self._unix() - (self._now() - self._unready[0]))
            self._send(f"it has been unready since {since} ({', '.join(self._unready[1])})")

    def _may_tell(self, kind: str) -> bool:
        """If so, that is counted."""
        now = self._now()
        spent_until = max(self._spent_until.get(kind, now), now) + INTERVAL_S
        if is_allowed := spent_until - now <= BURST * INTERVAL_S + 1e-6:
            self._spent_until[kind] = spent_until
        return is_allowed

    def _send(self, text: str) -> None:
        for outbox in self._outboxes:
            outbox.put(f"inferpulse on {self._node.name}: {text}.")


def _utc(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%d %H:%M:%S} UTC"
