"""Two ways from a request's planned spans to OTLP, which must give the same result.

Through the SDK, the spans pass the provider's sampler, limits and processors. Where all three are
our own defaults, they are written straight to protobuf, which costs much less.
"""

import os
import random
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.trace import SpanContext, StatusCode, Tracer

from inferpulse.export.otlp.request_spans import PlannedSpan

# An app may seed the shared generator, and its workers would then repeat each other's ids.
_random = random.SystemRandom()
_KNOWS_IF_REMOTE: int = trace_pb2.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_IS_REMOTE = trace_pb2.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK


def sdk_has_its_defaults() -> bool:
    return not any(
        name == "OTEL_TRACES_SAMPLER" or (name.startswith("OTEL_") and name.endswith("_LIMIT"))
        for name in os.environ
    )


def record_with(tracer: Tracer, planned: list[PlannedSpan], parent: SpanContext | None) -> None:
    """The first is the parent of the others."""
    context = Context()
    if parent is not None:
        context = trace.set_span_in_context(trace.NonRecordingSpan(parent), context)
    spans: list[tuple[trace.Span, int]] = []
    for plan in planned:
        span = tracer.start_span(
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


def encode(planned: list[PlannedSpan], parent: SpanContext | None) -> list[bytes]:
    """Each as a serialized `Span`. The first is the parent of the others."""
    if parent is not None and not parent.trace_flags.sampled:
        return []
    ids = _random.randbytes(16 + 8 * len(planned))
    trace_id, parent_id, state, flags = ids[-16:], b"", "", _KNOWS_IF_REMOTE
    if parent is not None:
        trace_id, parent_id = parent.trace_id.to_bytes(16), parent.span_id.to_bytes(8)
        state = parent.trace_state.to_header() if parent.trace_state else ""
        flags |= _IS_REMOTE if parent.is_remote else 0
    encoded = []
    for number, plan in enumerate(planned):
        span = trace_pb2.Span(
            trace_id=trace_id,
            span_id=ids[8 * number : 8 * number + 8],
            trace_state=state,
            parent_span_id=parent_id,
            flags=flags,
            name=plan.name,
            kind=trace_pb2.Span.SPAN_KIND_INTERNAL,
            start_time_unix_nano=plan.start,
            end_time_unix_nano=plan.end,
        )
        _fill(span.attributes.add, plan.attributes)
        add_event = span.events.add
        for name, attributes, at in plan.events:
            _fill(add_event(name=name, time_unix_nano=at).attributes.add, attributes)
        span.status.SetInParent()
        if plan.error is not None:
            span.status.code, span.status.message = trace_pb2.Status.STATUS_CODE_ERROR, plan.error
        encoded.append(span.SerializeToString())
        parent_id, flags = ids[:8], _KNOWS_IF_REMOTE
    return encoded


def _fill(add: Any, attributes: dict[str, Any]) -> None:
    for key, value in attributes.items():
        kind, cell = type(value), add(key=key).value
        if kind is str:
            cell.string_value = value
        elif kind is float:
            cell.double_value = value
        elif kind is int:
            cell.int_value = value
        elif kind is bool:
            cell.bool_value = value
        else:
            cell.array_value.SetInParent()
            for text in value:
                cell.array_value.values.add(string_value=text)
