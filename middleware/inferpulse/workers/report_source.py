"""This worker's own report."""

from inferpulse.devices.hardware import Hardware
from inferpulse.export.metrics.collector import MetricsCollector
from inferpulse.export.state_view import StateView
from inferpulse.workers.counts import counts_of, is_additive
from inferpulse.workers.reports import Report

_CACHE_READINGS = ("usage_ratio", "under_pressure")


def build_worker_report(view: StateView, metrics: MetricsCollector, hardware: Hardware) -> Report:
    state = view.snapshot()
    node, instance, events = state["node"], state["instance"], state["events"]
    subscribers = events.pop("subscribers")
    counts = {
        "series": {s.metric.name: counts_of(s) for s in metrics.collect() if is_additive(s)},
        "cache": {name: n for name, n in state["cache"].items() if name not in _CACHE_READINGS},
        "events": events,
        "output": metrics.output_tokens()._asdict(),
    }
    return Report(
        instance,
        counts,
        node["warnings"],
        node["fallbacks"],
        node["failed_checks"],
        state["exporters"],
        subscribers,
        hardware.gpus.share() if hardware.reporting else [],
        hardware.energy_per_token if hardware.reporting else None,
        [entry for entry in state["incidents"] if entry["id"].endswith(instance)],
    )
