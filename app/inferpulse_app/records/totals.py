"""The summaries of several runs, as `report` and `explain` show them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import to_builtins

from inferpulse.companion.store.incident_summary import CAUSES
from inferpulse.schema.codes import OUTCOMES
from inferpulse.schema.summary import Summary, merge
from inferpulse.schema.timeline import IN_FLIGHT, NO_OUTCOME, SavedEvent
from inferpulse_app.records.labels import NodeLabels
from inferpulse_app.records.overview import overview_of

MAX_NODE_EVENTS = 10
NODE_KINDS = {
    *CAUSES,
    *("node_starting", "node_draining", "node_stopped", "device_degraded", "compute_failure"),
    *("node_accepting_requests", "memory_pressure_crossed", "events_dropped_by_class"),
}
_FIGURES = ("count", "p50", "p90", "p99", "max")


class Totals:
    def __init__(
        self, runs: Sequence[Summary], labels: NodeLabels, oldest_at: float | None, expired: int
    ) -> None:
        self.runs, by_label = runs, defaultdict(list)
        for run in runs:
            by_label[labels.of(run.node, run.node_id)].append(run)
        # A node's runs are added together.
        self.by_node = {label: merge(parts) for label, parts in by_label.items()}
        self.whole = merge(self.by_node.values())
        # By outcome and then by reason, of the requests that are known to have ended.
        self.reasons: dict[str, dict[str, int]] = {name: {} for name in OUTCOMES}
        self.reasons |= ended_of(self.whole)
        self.requests = sum(counts_of(self.reasons).values())
        self.no_outcome = sum(self.whole.outcomes.get(NO_OUTCOME, {}).values())
        # The first request that any history still has, and those of the range that none has.
        self.oldest_at = oldest_at
        self.expired = expired
        events = [(e, labels.of(run.node, run.node_id)) for run in runs for e in _notable(run)]
        # The last starts, stops and faults, each with its node.
        self.node_events = sorted(events, key=lambda pair: pair[0].time)[-MAX_NODE_EVENTS:]

    def to_json(self, limit: int) -> dict[str, Any]:
        return {
            "overview": overview_of(self.whole, limit),
            "first_time": self.whole.first_at,
            "last_time": self.whole.last_at,
            "outcomes": counts_of(self.reasons),
            "reasons": self.reasons,
            "percentiles": _percentiles(self.whole),
            "sampled": self.whole.sampled,
            "by_node": [
                {"node": name, "outcomes": counts_of(ended_of(n)), "percentiles": _percentiles(n)}
                for name, n in self.by_node.items()
            ],
            "node_events": [{**to_builtins(e), "node": node} for e, node in self.node_events],
        }

    def expiry_json(self) -> dict[str, Any]:
        return {"expired": self.expired, "partial": True} if self.expired else {}


def ended_of(summary: Summary) -> dict[str, dict[str, int]]:
    return {k: v for k, v in summary.outcomes.items() if k not in (IN_FLIGHT, NO_OUTCOME)}


def counts_of(reasons: dict[str, dict[str, int]]) -> dict[str, int]:
    return {outcome: sum(counts.values()) for outcome, counts in reasons.items()}


def _notable(run: Summary) -> Iterator[SavedEvent]:
    """A status is announced again with each further reason, which would crowd out its cause."""
    last_kind = None
    for event in (event for event in run.events if event.kind in NODE_KINDS):
        if event.kind != last_kind or last_kind not in ("node_unavailable", "node_degraded"):
            yield event
        last_kind = event.kind


def _percentiles(summary: Summary) -> dict[str, Any]:
    found = summary.distributions.items()
    return {name: {key: getattr(one, key) for key in _FIGURES} for name, one in found}
