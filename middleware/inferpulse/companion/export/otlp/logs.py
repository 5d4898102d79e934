"""Events that belong to no request, as log records."""

from typing import Any

from opentelemetry.sdk.logs import LoggerProvider, LogRecordProcessor, ReadableLogRecord
from opentelemetry.sdk.resources import Resource

from inferpulse.common.otel.attributes import SCOPE
from inferpulse.common.otel.recording import write_logs
from inferpulse.schema.event import Event
from inferpulse.version import __version__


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
    def __init__(self, resource: Resource) -> None:
        self._collector = _Collector()
        provider = LoggerProvider(resource, shutdown_on_exit=False)
        provider.add_log_record_processor(self._collector)
        self._logger = provider.get_logger(SCOPE, __version__)

    def record(self, events: list[Event]) -> list[ReadableLogRecord]:
        write_logs(self._logger, events)
        records, self._collector.records = self._collector.records, []
        return records
