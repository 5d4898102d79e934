"""What one of several workers sends over OTLP, where a back end adds them all up."""

from inferpulse.export.metrics.node import EVICTIONS, EXPORTER_UP
from inferpulse.export.metrics.series import Series
from inferpulse.runtime import Runtime
from inferpulse.workers.reports import adds_up


def own_share(runtime: Runtime) -> list[Series]:
    """Its own counts. Only the reporting worker sends what is true of the node as a whole."""
    series = runtime.collect()
    if runtime.hardware.reporting:
        return series
    repeated = EVICTIONS if runtime.node.engine.shared else None
    return [
        s for s in series if (adds_up(s) and s.metric is not repeated) or s.metric is EXPORTER_UP
    ]
