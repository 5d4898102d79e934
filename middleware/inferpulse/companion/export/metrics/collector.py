"""Reads every metric of the node, at one moment."""

from typing import TYPE_CHECKING, NamedTuple

from inferpulse.companion.api.state_view import cache_counts, event_counts
from inferpulse.companion.export.metrics import node as node_metrics
from inferpulse.companion.export.metrics.device import collect_devices
from inferpulse.companion.export.metrics.usage import collect_usage
from inferpulse.schema.series import Series, known
from inferpulse.schema.status import NodeStatus

if TYPE_CHECKING:
    from inferpulse.companion.companion import Companion


class OutputTokens(NamedTuple):
    ended: int = 0
    running: int = 0
    # Ended requests that generated something, in a number of tokens that is not known.
    uncounted_requests: int = 0


class MetricsCollector:
    def __init__(self, companion: "Companion") -> None:
        self._companion = companion

    def collect(self, status: NodeStatus | None = None) -> list[Series]:
        """With no status, the newest of any worker is used."""
        companion = self._companion
        if (status := status or companion.workers.last_status) is None:
            return self.collect_process()
        usage = collect_usage(companion.attribution, has_targets=status.has_targets)
        with companion.lock:
            counts = cache_counts(companion, status), event_counts(companion)
            return [
                *node_metrics.count_requests(status.totals),
                *companion.request_metrics.collect(),
                *usage,
                *node_metrics.collect_node(status, *counts),
                known(node_metrics.LOAD, {(): companion.planning.load_watch.load}),
                node_metrics.last_incident_times(companion.incidents.listed.values()),
                *self.collect_process(),
            ]

    def collect_process(self) -> list[Series]:
        """Those that a process has even if it serves nothing."""
        companion, hardware = self._companion, self._companion.hardware
        with companion.lock:
            return [
                node_metrics.exporters_up(dict(companion.exporter_health.working)),
                *collect_devices(
                    hardware.gpus.devices, hardware.host.last, hardware.energy_per_token
                ),
            ]

    def output_tokens(self) -> OutputTokens:
        companion, metrics = self._companion, self._companion.request_metrics
        with companion.lock:
            running = sum(record.engine.tokens for record in companion.requests.in_flight())
            return OutputTokens(metrics.output_tokens, running, metrics.uncounted_requests)
