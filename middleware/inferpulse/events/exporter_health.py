"""Which exporters are failing. They note it from their own threads; `report` announces it."""

from inferpulse.events.bus import Bus
from inferpulse.events.internal_errors import logger
from inferpulse.events.kinds.event_system import (
    TelemetryExporterDegraded,
    TelemetryExporterRecovered,
)


class ExporterHealth:
    def __init__(self, bus: Bus) -> None:
        # An exporter is here once it has made an attempt.
        self.working: dict[str, bool] = {}
        self._bus = bus
        self._announced: set[str] = set()

    def succeeded(self, exporter: str) -> None:
        self.working[exporter] = True

    def failed(self, exporter: str, why: str) -> None:
        if self.working.get(exporter, True):
            logger.warning("inferpulse: %s is failing and will be retried: %s", exporter, why)
        self.working[exporter] = False

    def report(self) -> None:
        """Call at most once a second."""
        failing = {name for name, works in dict(self.working).items() if not works}
        before, self._announced = self._announced, failing
        if failing - before:
            self._bus.publish(TelemetryExporterDegraded(sorted(failing - before)), "export")
        if before - failing:
            self._bus.publish(TelemetryExporterRecovered(sorted(before - failing)), "export")
