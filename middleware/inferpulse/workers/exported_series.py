"""The series that one worker exports over OTLP. The backend sums them across workers."""

from inferpulse.devices.hardware import Hardware
from inferpulse.export.metrics.collector import MetricsCollector
from inferpulse.export.metrics.node import EVICTIONS, EXPORTER_UP
from inferpulse.export.metrics.series import Series
from inferpulse.node.engine import EngineState
from inferpulse.workers.counts import is_additive


def worker_series(
    metrics: MetricsCollector, hardware: Hardware, engine: EngineState
) -> list[Series]:
    """Its own counts. Only the reporting worker sends what is true of the node as a whole."""
    series = metrics.collect()
    if hardware.reporting:
        return series
    repeated = EVICTIONS if engine.shared else None
    return [
        s
        for s in series
        if (is_additive(s) and s.metric is not repeated) or s.metric is EXPORTER_UP
    ]
