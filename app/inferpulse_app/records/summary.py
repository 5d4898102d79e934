"""A journal's outcomes, percentiles and notable requests, in memory that does not grow with it."""

import heapq
import math
from collections import Counter, defaultdict, deque
from typing import Any

from inferpulse.companion.store.incident_summary import CAUSES
from inferpulse.schema.catalogue import OUTCOME_KINDS
from inferpulse.schema.codes import OUTCOMES
from inferpulse_app.records.distribution import METRIC_FIELDS, Distribution
from inferpulse_app.records.journal import Journal, JournalEntry
from inferpulse_app.records.overview import OverviewBuilder, overview_json
from inferpulse_app.records.rebuild import rebuild
from inferpulse_app.records.request_filter import RequestFilter
from inferpulse_app.records.schema import Parsed, RequestLists, Timeline, lists_json

MAX_OPEN = 10_000
MAX_REASONS = 64
MAX_NODE_EVENTS = 10
MAX_NODES = 1000
NODE_KINDS = {
    *CAUSES,
    *("node_starting", "node_draining", "node_stopped", "device_degraded", "compute_failure"),
    *("node_accepting_requests", "memory_pressure_crossed", "events_dropped_by_class"),
}


def repeats_status(kind: str, last_kind: str | None) -> bool:
    """A status is announced again with each further reason, which would crowd out its cause."""
    return kind == last_kind and kind in ("node_unavailable", "node_degraded")


class _TopN:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._heap: list[tuple[float, int, JournalEntry]] = []
        self._offers = 0

    def offer(self, key: float, line: JournalEntry) -> None:
        self._offers += 1
        push = heapq.heappush if len(self._heap) < self._limit else heapq.heappushpop
        push(self._heap, (key, self._offers, line))

    def timelines(self) -> list[Parsed[Timeline]]:
        lines = (line for _, _, line in sorted(self._heap, reverse=True))
        return [line.timeline or rebuild([line], with_phases=False) for line in lines]


class Summary:
    def __init__(self, journal: Journal, limit: int, wanted: RequestFilter) -> None:
        self.journal = journal
        self.events = 0
        self.first_time, self.last_time = math.inf, -math.inf
        self.outcomes: dict[str, Counter[str]] = {outcome: Counter() for outcome in OUTCOMES}
        self.distributions = {name: Distribution() for name in METRIC_FIELDS}
        self.node_events: deque[JournalEntry] = deque(maxlen=MAX_NODE_EVENTS)
        self.nodes: set[str] = set()
        self._limit = limit
        self._wanted = wanted
        self._overview = OverviewBuilder()
        self._lists: defaultdict[str, _TopN] = defaultdict(lambda: _TopN(limit))
        # The receipt and the latest event of each request that has not ended.
        self._open: dict[str, list[JournalEntry]] = {}
        # Outcomes that came with no receipt before them, as when files are joined out of order.
        self._ended_before_receipt: set[str] = set()
        self._overflowed = False
        for line in journal:
            self._add(line)
        self._open = {key: lines for key, lines in self._open.items() if self._wants(lines[0])}
        self.overview = self._overview.build(limit)

    @property
    def no_outcome(self) -> int | None:
        return None if self._overflowed else len(self._open)

    def requests(self) -> RequestLists:
        newest = heapq.nlargest(self._limit, self._open.values(), lambda lines: lines[0].event.time)
        return {
            "no_outcome": [rebuild(lines, with_phases=False) for lines in newest],
            **{name: self._lists[name].timelines() for name in ("failed", "slowest", "rejected")},
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "overview": overview_json(self.overview),
            "events": self.events,
            "first_time": self.first_time,
            "last_time": self.last_time,
            "skipped_lines": self.journal.skipped,
            "repeated_lines": self.journal.repeated,
            "missing_events": self.journal.missing,
            "outcomes": {name: reasons.total() for name, reasons in self.outcomes.items()},
            "no_outcome": self.no_outcome,
            "reasons": self.outcomes,
            "percentiles": {name: values.describe() for name, values in self.distributions.items()},
            "node_events": [line.raw for line in self.node_events],
            "requests": lists_json(self.requests()),
        }

    def _add(self, line: JournalEntry) -> None:
        event = line.event
        self.events += 1
        self.first_time = min(self.first_time, event.time)
        self.last_time = max(self.last_time, event.time)
        if event.kind in NODE_KINDS and self._wanted.covers(event.time):
            last_kind = self.node_events[-1].event.kind if self.node_events else None
            if not repeats_status(event.kind, last_kind):
                self.node_events.append(line)
        if line.timeline and line.timeline.value.node and len(self.nodes) < MAX_NODES:
            self.nodes.add(line.timeline.value.node)
        if (request_id := event.request_id) is None:
            return
        if event.kind in OUTCOME_KINDS:
            if (
                self._open.pop(request_id, None) is None
                and len(self._ended_before_receipt) < MAX_OPEN
            ):
                self._ended_before_receipt.add(request_id)
            if self._wants(line):
                self._add_outcome(OUTCOME_KINDS[event.kind], line)
            elif line.timeline is not None:
                self._overview.note_prompt(line.timeline.value)
        elif event.kind == "request_received" and request_id not in self._ended_before_receipt:
            if len(self._open) >= MAX_OPEN:
                self._overflowed = True
                del self._open[next(iter(self._open))]
            self._open[request_id] = [line]
        elif request_id in self._open:
            self._open[request_id][1:] = [line]

    def _wants(self, line: JournalEntry) -> bool:
        """Of a request's receipt or its outcome."""
        received_at = line.event.time - (line.data.duration_s or 0)
        if line.timeline is not None:
            received_at = line.timeline.value.received_at or received_at
        return self._wanted.allows(received_at, line.data.tenant)

    def _add_outcome(self, outcome: str, line: JournalEntry) -> None:
        if line.timeline is not None:
            self._overview.add(line.timeline.value)
        reasons, reason = self.outcomes[outcome], line.data.reason or "unknown"
        reasons[reason if reason in reasons or len(reasons) < MAX_REASONS else "other"] += 1
        if outcome == "completed":
            for name, values in self.distributions.items():
                if (value := getattr(line.data, name)) is not None:
                    values.add(value)
        if outcome not in ("completed", "cancelled"):
            name = "rejected" if outcome == "rejected" else "failed"
            self._lists[name].offer(line.event.time, line)
        elif line.data.duration_s is not None:
            self._lists["slowest"].offer(line.data.duration_s, line)
