"""This worker's own report."""

from inferpulse.devices.hardware import Hardware
from inferpulse.export.metrics.collector import MetricsCollector
from inferpulse.export.state_view import StateView
from inferpulse.steps.usage import UsageTable, usage_counts
from inferpulse.storage.incident_summary import UNCLEAN_STOP
from inferpulse.workers.counts import counts_of, exemplars_of, is_additive
from inferpulse.workers.reports import WorkerReport

_CACHE_READINGS = ("usage_ratio", "under_pressure")


def build_worker_report(
    view: StateView, metrics: MetricsCollector, hardware: Hardware, usage: UsageTable
) -> WorkerReport:
    state, series = view.snapshot(), list(filter(is_additive, metrics.collect()))
    node, instance, events = state["node"], state["instance"], state["events"]
    subscribers = events.pop("subscribers")
    del events["progress_interval_s"]
    counts = {
        "series": {one.metric.name: counts_of(one) for one in series},
        "usage": usage_counts(usage.rows()),
        "cache": {name: n for name, n in state["cache"].items() if name not in _CACHE_READINGS},
        "events": events,
        "output": metrics.output_tokens()._asdict(),
    }
    return WorkerReport(
        instance,
        counts,
        node["warnings"],
        node["fallbacks"],
        node["failed_checks"],
        state["exporters"],
        subscribers,
        hardware.gpus.share() if hardware.reporting else [],
        hardware.energy_per_token if hardware.reporting else None,
        # A worker's unclean stop is recorded by its replacement, which the others learn from.
        [e for e in state["incidents"] if e["id"].endswith(instance) or e["cause"] == UNCLEAN_STOP],
        [exemplar for one in series for exemplar in exemplars_of(one)],
        view.attribution.recent_attainment(),
    )
