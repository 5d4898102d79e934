"""Events that belong to no request, as log records."""

from typing import Any

from opentelemetry.context import Context
from opentelemetry.logs import SeverityNumber
from opentelemetry.sdk.logs import LoggerProvider, LogRecordProcessor, ReadableLogRecord
from opentelemetry.sdk.resources import Resource

from inferpulse.events.event import Event
from inferpulse.export.otlp.attributes import SCOPE, flatten, nanoseconds
from inferpulse.export.otlp.destinations import Destination
from inferpulse.version import __version__

_ERRORS = (
    "_failed",
    "_failure",
    "_unavailable",
    "device_lost",
    "out_of_memory_condition",
)
_WARNINGS = (
    "_degraded",
    "_crossed",
    "_error",
    "_violation",
    "_incompatibility",
    "_fallback_activated",
    "warning_raised",
    "recoverable_native_failure",
    "degraded_operation_entered",
    "events_dropped_by_class",
)


def is_logged(event: Event) -> bool:
    """A request's own events are on its spans. Coalescing is routine, and has a counter."""
    if event.request_id is not None:
        return event.family in ("resource", "diagnostic")
    return event.kind != "events_coalesced"


class _Collector(LogRecordProcessor):
    def __init__(self) -> None:
        self.records: list[ReadableLogRecord] = []

    def on_emit(self, log_record: Any) -> None:
        parts = log_record.log_record, log_record.resource, log_record.instrumentation_scope
        self.records.append(ReadableLogRecord(*parts))

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to release."""

    def force_flush(self, *args: Any, **kwargs: Any) -> bool:
        return True


class Logs:
    def __init__(self, destination: Destination, resource: Resource) -> None:
        self._collector = _Collector()
        self.provider = destination.app_provider
        if destination.protocol is not None:
            self.provider = LoggerProvider(resource, shutdown_on_exit=False)
            self.provider.add_log_record_processor(self._collector)
        self._logger = self.provider.get_logger(SCOPE, __version__)

    def record(self, events: list[Event]) -> list[ReadableLogRecord]:
        """Returns what we must export ourselves: nothing, with the app's provider."""
        for event in events:
            severity = _severity(event.kind)
            envelope = {
                "family": event.family,
                "source": event.source,
                "instance": event.instance,
                "seq": event.seq,
                "request.id": event.request_id,
            }
            self._logger.emit(
                timestamp=nanoseconds(event.time),
                context=Context(),
                severity_number=severity,
                severity_text=severity.name,
                event_name=event.kind,
                body=event.kind,
                attributes={**flatten(event.data), **flatten(envelope, "inferpulse.")},
            )
        records, self._collector.records = self._collector.records, []
        return records


def _severity(kind: str) -> SeverityNumber:
    if kind.endswith(_WARNINGS):
        return SeverityNumber.WARN
    return SeverityNumber.ERROR if kind.endswith(_ERRORS) else SeverityNumber.INFO
