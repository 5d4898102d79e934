"""Which exporters are failing. They note it from their own threads; `report` announces it."""

import logging

from inferpulse.common.log import Logger
from inferpulse.companion.events.bus import Bus
from inferpulse.schema.kinds.event_system import (
    TelemetryExporterDegraded,
    TelemetryExporterRecovered,
)


class ExporterHealth:
    def __init__(self, bus: Bus, log: Logger) -> None:
        self._log = log
        # An exporter is here once it has made an attempt.
        self.working: dict[str, bool] = {}
        self._bus = bus
        self._announced: set[str] = set()

    def succeeded(self, exporter: str) -> None:
        self.working[exporter] = True

    def failed(self, exporter: str, why: str | None) -> None:
        """Without `why`, the caller logs it."""
        if why is not None and self.working.get(exporter, True):
            self._log.write(logging.WARNING, f"{exporter} is failing and will be retried: {why}")
        self.working[exporter] = False

    def report(self) -> None:
        """Call at most once a second."""
        failing = {name for name, works in dict(self.working).items() if not works}
        before, self._announced = self._announced, failing
        if failing - before:
            self._bus.publish(TelemetryExporterDegraded(sorted(failing - before)), "export")
        if before - failing:
            self._bus.publish(TelemetryExporterRecovered(sorted(before - failing)), "export")
