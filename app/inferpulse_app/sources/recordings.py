"""Journals and incident files as sources. Their requests are loaded into temporary tables."""

import copy
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from inferpulse.companion.store.database import as_json, to_micro
from inferpulse.companion.store.query.reader import Reader
from inferpulse.companion.store.query.requests import distinct, find
from inferpulse.companion.store.query.selection import Selection
from inferpulse.companion.store.query.usage import Grouping
from inferpulse.companion.store.rows import add_events, run_label
from inferpulse.schema.timeline import NO_OUTCOME, SavedEvent, Timeline
from inferpulse.schema.usage import UsageByRun
from inferpulse_app.exits import CommandError, Exit, print_error
from inferpulse_app.records.files import load_incident
from inferpulse_app.records.journal import Journal, JournalEntry, parse_entry
from inferpulse_app.records.rebuild import timelines_in, with_events
from inferpulse_app.records.request_lists import AFFECTED, ENDED_LISTS
from inferpulse_app.records.schema import Incident, Parsed
from inferpulse_app.records.tables import load_tables
from inferpulse_app.records.totals import NODE_KINDS
from inferpulse_app.sources.saved import SavedSource

MAX_NODE_EVENTS = 10_000


class JournalSource(SavedSource):
    title = "Journal"
    lists = (NO_OUTCOME, *ENDED_LISTS)

    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__(paths)
        self.journal = Journal(paths)
        self.events = 0
        self.first_time, self.last_time = math.inf, -math.inf
        self._node_events: deque[SavedEvent] = deque(maxlen=MAX_NODE_EVENTS)
        # The name and id of the node that each process was part of, where a timeline says so.
        nodes: dict[str, tuple[str | None, str | None]] = {}
        tables = load_tables(paths[0], timelines_in(map(self._count, self.journal), nodes))
        events = [
            (
                run_label(*nodes.get(one.instance, (None, None))),
                to_micro(one.time) or 0,
                as_json(one),
            )
            for one in self._node_events
        ]
        with tables.opened() as db:
            add_events(db, events)
        self._reader.tables.append(tables)
        for warning in self.journal.warnings():
            print_error(warning)

    async def timeline(self, any_id: str) -> Timeline | None:
        found = await super().timeline(any_id)
        our_id = any_id if found is None else found.id
        return with_events(found, our_id, self.journal.lines_of(our_id))

    async def usage(self, wanted: Selection, grouping: Grouping) -> UsageByRun:
        if self.journal.skipped or self.journal.missing != 0:
            self._reader.note("The journal lacks some events, and so perhaps some usage")
        return await super().usage(wanted, grouping)

    def to_json(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("events", "first_time", "last_time")},
            "skipped_lines": self.journal.skipped,
            "repeated_lines": self.journal.repeated,
            "missing_events": self.journal.missing,
        }

    def _count(self, line: JournalEntry) -> JournalEntry:
        self.events += 1
        self.first_time = min(self.first_time, line.event.time)
        self.last_time = max(self.last_time, line.event.time)
        if line.event.kind in NODE_KINDS:
            self._node_events.append(line.event)
        return line


class IncidentSource(SavedSource):
    title = "File"
    lists = (AFFECTED,)

    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__(paths)
        self._loaded = [(path, load_incident(path)) for path in paths]
        affected = distinct(one for _, found in self._loaded for one in found.value.requests)
        by_id = {one.id: one for one in affected}
        self._reader.tables.append(tables := load_tables(paths[0], affected))
        tables.timelines = lambda rows: [copy.copy(by_id[row.columns.id]) for row in rows]

    async def timeline(self, any_id: str) -> Timeline | None:
        return await super().timeline(any_id) or from_events_before(self._loaded, any_id)

    async def usage(self, wanted: Selection, grouping: Grouping) -> UsageByRun:
        message = f"{self.paths[0]} holds no history or journal, which is where usage is kept."
        raise CommandError(Exit.BAD_FILE, message)

    def _read_incidents(self) -> list[tuple[Path, Parsed[Incident]]]:
        return self._loaded


def from_events_before(
    incidents: Iterable[tuple[Path, Parsed[Incident]]], any_id: str
) -> Timeline | None:
    """A request that had ended by the time of an incident, from the events that it keeps."""
    for path, incident in incidents:
        lines = list(_valid_entries(incident))
        found = find(Reader([load_tables(path, timelines_in(lines, {}))]), any_id)
        if (found := with_events(found, any_id if found is None else found.id, lines)) is not None:
            found.node = incident.value.node
            return found
    return None


def _valid_entries(incident: Parsed[Incident]) -> Iterator[JournalEntry]:
    for raw in incident.raw.get("events", ()):
        with suppress(msgspec.ValidationError):
            yield parse_entry(raw)
