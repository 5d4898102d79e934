"""Adds up runs from history, or single requests: outcomes, percentiles and lost time, by node."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from msgspec import to_builtins

from inferpulse.schema.codes import OUTCOMES
from inferpulse_app.records.distribution import METRIC_FIELDS, Distribution
from inferpulse_app.records.history_schema import RunSummary
from inferpulse_app.records.labels import NodeLabels
from inferpulse_app.records.overview import OverviewBuilder, overview_json
from inferpulse_app.records.schema import Event, Timeline
from inferpulse_app.records.summary import MAX_NODE_EVENTS, NODE_KINDS, repeats_status


@dataclass
class NodeTotals:
    outcomes: Counter[str] = field(default_factory=Counter)
    # Of the completed requests.
    distributions: defaultdict[str, Distribution] = field(
        default_factory=lambda: defaultdict(Distribution)
    )


class Totals:
    def __init__(self, labels: NodeLabels) -> None:
        self.overview = OverviewBuilder()
        self.outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.outcomes.update((name, Counter()) for name in OUTCOMES)
        self.distributions = {name: Distribution() for name in METRIC_FIELDS}
        # By label, so a node's runs are added together.
        self.by_node: defaultdict[str | None, NodeTotals] = defaultdict(NodeTotals)
        # The percentiles are of a sample.
        self.sampled = False
        # The first request that any of the histories still has.
        self.oldest_at: float | None = None
        self._labels = labels
        self._times: list[float] = []
        self._events: list[tuple[Event, str | None]] = []

    @property
    def requests(self) -> int:
        return sum(reasons.total() for reasons in self.outcomes.values())

    @property
    def span(self) -> tuple[float | None, float | None]:
        return min(self._times, default=None), max(self._times, default=None)

    @property
    def node_events(self) -> list[tuple[Event, str | None]]:
        """The last starts, stops and faults, each with its node."""
        return sorted(self._events, key=lambda pair: pair[0].time)[-MAX_NODE_EVENTS:]

    def add_run(self, run: RunSummary) -> None:
        label, last_kind = self._labels.of(run.node, run.node_id), None
        self.overview.add_run(run)
        self.sampled |= run.sampled
        self._times += (time for time in (run.first_at, run.last_at) if time is not None)
        node = self.by_node[label]
        for outcome, reasons in run.outcomes.items():
            self.outcomes[outcome].update(reasons)
            node.outcomes[outcome] += sum(reasons.values())
        for name in run.distributions.keys() & self.distributions.keys():
            self.distributions[name].merge(run.distributions[name])
            node.distributions[name].merge(run.distributions[name])
        for event in run.events:
            if event.kind in NODE_KINDS and not repeats_status(event.kind, last_kind):
                self._events.append((event, label))
                last_kind = event.kind

    def add_request(self, timeline: Timeline) -> None:
        self.overview.add(timeline)
        node = self.by_node[self._labels.of(timeline.node, timeline.node_id)]
        if (outcome := timeline.outcome or ("unfinished" if timeline.unfinished else None)) is None:
            return
        self.outcomes[outcome][timeline.reason or "unknown"] += 1
        node.outcomes[outcome] += 1
        if timeline.received_at is not None:
            self._times += timeline.received_at, timeline.received_at + (timeline.duration_s or 0)
        for name in METRIC_FIELDS if outcome == "completed" else ():
            if (value := getattr(timeline, name)) is not None:
                self.distributions[name].add(value)
                node.distributions[name].add(value)

    def note_oldest(self, time: float | None) -> None:
        if time is not None:
            self.oldest_at = min(time, self.oldest_at or time)

    def to_json(self, limit: int) -> dict[str, Any]:
        return {
            "overview": overview_json(self.overview.build(limit)),
            **dict(zip(("first_time", "last_time"), self.span, strict=True)),
            "oldest_at": self.oldest_at,
            "outcomes": {name: reasons.total() for name, reasons in self.outcomes.items()},
            "reasons": self.outcomes,
            "percentiles": _describe(self.distributions),
            "sampled": self.sampled,
            "by_node": [
                {"node": label, "outcomes": n.outcomes, "percentiles": _describe(n.distributions)}
                for label, n in self.by_node.items()
            ],
            "node_events": [{**to_builtins(e), "node": node} for e, node in self.node_events],
        }


def _describe(distributions: dict[str, Distribution]) -> dict[str, Any]:
    return {name: distributions[name].describe() for name in METRIC_FIELDS}
