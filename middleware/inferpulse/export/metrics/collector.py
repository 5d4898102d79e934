"""Reads every metric of one process, at one moment."""

from dataclasses import dataclass
from threading import RLock
from typing import NamedTuple

from inferpulse.devices.hardware import Hardware
from inferpulse.events.bus_monitor import BusMonitor
from inferpulse.events.exporter_health import ExporterHealth
from inferpulse.events.state import State
from inferpulse.export.metrics import node as node_metrics
from inferpulse.export.metrics.device import collect_devices
from inferpulse.export.metrics.request import RequestMetrics
from inferpulse.export.metrics.series import Series
from inferpulse.export.metrics.usage import collect_usage
from inferpulse.node.controller import Node
from inferpulse.requests.store import RequestStore
from inferpulse.steps.attribution import Attribution
from inferpulse.storage.incidents import Incidents


class OutputTokens(NamedTuple):
    ended: int = 0
    running: int = 0
    # Ended requests that generated something, in a number of tokens that is not known.
    uncounted_requests: int = 0


@dataclass(frozen=True)
class MetricsCollector:
    lock: RLock
    state: State
    node: Node
    requests: RequestStore
    request_metrics: RequestMetrics
    attribution: Attribution
    hardware: Hardware
    incidents: Incidents
    exporter_health: ExporterHealth
    bus_monitor: BusMonitor

    def collect(self) -> list[Series]:
        usage = collect_usage(self.attribution, has_targets=self.node.policies.has_targets)
        with self.lock:
            cache = self.node.engine.known_counts(self.state.cache)
            return [
                *node_metrics.count_requests(self.state.totals()),
                *self.request_metrics.collect(),
                *usage,
                *node_metrics.collect_node(self.node, cache, self.bus_monitor),
                node_metrics.last_incident_times(self.incidents.listed.values()),
                *self.collect_process(),
            ]

    def collect_process(self) -> list[Series]:
        """Those that a process has even if it serves nothing."""
        hardware = self.hardware
        with self.lock:
            return [
                node_metrics.exporters_up(dict(self.exporter_health.working)),
                *collect_devices(
                    hardware.gpus.devices, hardware.host.last, hardware.energy_per_token
                ),
            ]

    def output_tokens(self) -> OutputTokens:
        metrics = self.request_metrics
        with self.lock:
            running = sum(record.engine.tokens for record in self.requests.in_flight())
            return OutputTokens(metrics.output_tokens, running, metrics.uncounted_requests)
