"""Hands our spans and events to a provider: the companion's, or one that the app has set up."""

from collections.abc import Iterable
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.logs import SeverityNumber
from opentelemetry.trace import SpanContext, StatusCode, TraceFlags, Tracer, TraceState

from inferpulse.common.otel.attributes import flatten, nanoseconds
from inferpulse.schema.event import Event
from inferpulse.schema.series import Labels, Metric
from inferpulse.schema.telemetry import PlannedTrace, SpanId

APPLICATION = "application"
# A training loop's span holds an event for each window, for hours.
MAX_SPAN_EVENTS = 4096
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


def to_span_id(context: SpanContext) -> SpanId:
    ids = context.trace_id.to_bytes(16), context.span_id.to_bytes(8)
    state = list(context.trace_state.items()) if context.trace_state else []
    return SpanId(*ids, context.is_remote, int(context.trace_flags), state)


def to_context(span: SpanId) -> SpanContext:
    ids = int.from_bytes(span.trace_id), int.from_bytes(span.span_id)
    return SpanContext(*ids, span.is_remote, TraceFlags(span.flags), TraceState(span.state))


class SpanWriter:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        # The later `application` spans continue the first one's trace.
        self._application: SpanId | None = None

    def write(self, planned: PlannedTrace) -> None:
        is_application, context = planned.spans[0].name == APPLICATION, Context()
        if (parent := self._application if is_application else planned.parent) is not None:
            context = trace.set_span_in_context(trace.NonRecordingSpan(to_context(parent)), context)
        spans: list[tuple[trace.Span, int]] = []
        for plan in planned.spans:
            span = self._tracer.start_span(
                plan.name, context, attributes=plan.attributes, start_time=plan.start
            )
            if not spans:
                context = trace.set_span_in_context(span, context)
            for event in plan.events:
                span.add_event(*event)
            if plan.error is not None:
                span.set_status(StatusCode.ERROR, plan.error)
            spans.append((span, plan.end))
        for span, end in reversed(spans):
            span.end(end)
        if is_application and self._application is None:
            self._application = to_span_id(spans[0][0].get_span_context())


def write_logs(logger: Any, events: Iterable[Event]) -> None:
    for event in events:
        severity = _severity(event.kind)
        envelope = {
            "family": event.family,
            "source": event.source,
            "instance": event.instance,
            "seq": event.seq,
            "request.id": event.request_id,
        }
        logger.emit(
            timestamp=nanoseconds(event.time),
            context=Context(),
            severity_number=severity,
            severity_text=severity.name,
            event_name=event.kind,
            body=event.kind,
            attributes={**flatten(event.data), **flatten(envelope, "inferpulse.")},
        )


def label_attributes(metric: Metric, labels: Labels) -> dict[str, str]:
    return {name: value for name, value in zip(metric.labels, labels, strict=True) if value}


def _severity(kind: str) -> SeverityNumber:
    if kind.endswith(_WARNINGS):
        return SeverityNumber.WARN
    return SeverityNumber.ERROR if kind.endswith(_ERRORS) else SeverityNumber.INFO
