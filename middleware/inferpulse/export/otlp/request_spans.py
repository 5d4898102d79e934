"""A finished request as a fixed, small set of spans. They are built afterwards, off its path."""

from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanContext, StatusCode, Tracer

from inferpulse.events.bus import Bus
from inferpulse.events.event import Event
from inferpulse.export.otlp.attributes import flatten, nanoseconds
from inferpulse.requests.explanation import explain
from inferpulse.requests.record import Record
from inferpulse.requests.timeline import phases_of

_SPAN_OF_PHASE = {"admission": "queue", "queue": "queue", "prefill": "prefill", "decode": "decode"}
_SPAN_OF_FAMILY = {"prefill": "prefill", "kv_cache": "prefill", "generation": "decode"}
_SPAN_OF_KIND = {"request_queued": "queue", "request_admitted": "queue"}
# Times are rounded on their way to Unix seconds.
_SLACK_NS = 2000


def record_spans(tracer: Tracer, record: Record, bus: Bus, provider: str) -> None:
    def at(monotonic: float) -> int:
        return nanoseconds(bus.unix_time(monotonic))

    ended_at = record.received_at if record.ended_at is None else record.ended_at
    phases = phases_of(record)
    # With several sequences, a span runs from the first one's start to the last one's end.
    windows: dict[str, tuple[int, int]] = {}
    for phase in phases:
        if name := _SPAN_OF_PHASE.get(phase.name):
            start, end = (
                at(phase.started_at),
                at(ended_at if phase.ended_at is None else phase.ended_at),
            )
            earlier = windows.get(name, (start, end))
            windows[name] = min(start, earlier[0]), max(end, earlier[1])
    if "decode" in windows and record.sequences:  # the list of phases is capped
        last = max(sequence.ended_at or ended_at for sequence in record.sequences.values())
        windows["decode"] = windows["decode"][0], at(last)

    parent = Context()
    if isinstance(record.trace_parent, SpanContext):
        parent = trace.set_span_in_context(trace.NonRecordingSpan(record.trace_parent), parent)
    attributes = _attributes(record, provider, windows, ended_at)
    attributes["inferpulse.explanation"] = explain(record, phases, ended_at)
    request = tracer.start_span(
        "request", parent, attributes=attributes, start_time=at(record.received_at)
    )
    inside = trace.set_span_in_context(request, parent)
    spans = {
        name: tracer.start_span(name, inside, start_time=start)
        for name, (start, _) in windows.items()
    }
    if request.is_recording():
        for event in record.events:
            span = spans.get(_home_of(event, windows), request)
            span.add_event(
                event.kind, {**flatten(event.data), "source": event.source}, nanoseconds(event.time)
            )
    if record.outcome in ("failed", "timed_out"):
        request.set_status(StatusCode.ERROR, record.reason)
    for name, span in spans.items():
        span.end(windows[name][1])
    request.end(at(ended_at))


def _home_of(event: Event, windows: dict[str, tuple[int, int]]) -> str:
    """The span that the event is about, if it also falls within it."""
    name = _SPAN_OF_KIND.get(event.kind) or _SPAN_OF_FAMILY.get(event.family, "request")
    start, end = windows.get(name, (0, 0))
    return name if start - _SLACK_NS <= nanoseconds(event.time) <= end + _SLACK_NS else "request"


def _attributes(
    record: Record, provider: str, windows: dict[str, tuple[int, int]], ended_at: float
) -> dict[str, Any]:
    def seconds_in(name: str) -> float | None:
        return (windows[name][1] - windows[name][0]) / 1e9 if name in windows else None

    completed = record.outcome == "completed"
    return flatten(
        {
            "gen_ai.operation.name": record.operation,
            "gen_ai.provider.name": provider,
            "gen_ai.request.model": record.requested_model,
            "gen_ai.request.stream": record.stream,
            "gen_ai.response.id": record.answer.response_id,
            "gen_ai.response.model": record.answer.model,
            "gen_ai.response.finish_reasons": [record.reason]
            if completed and record.reason
            else None,
            "gen_ai.usage.input_tokens": record.input_tokens,
            "gen_ai.usage.output_tokens": record.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
            "gen_ai.latency.e2e": ended_at - record.received_at,
            "gen_ai.latency.time_to_first_token": record.ttft_s,
            "gen_ai.latency.time_in_queue": seconds_in("queue"),
            "gen_ai.latency.time_in_model_prefill": seconds_in("prefill"),
            "gen_ai.latency.time_in_model_decode": seconds_in("decode"),
            "http.response.status_code": record.status_code,
            "url.path": record.path,
            "error.type": record.reason if record.outcome in ("failed", "timed_out") else None,
            "inferpulse.request.id": record.id,
            "inferpulse.request.client_id": record.client_id,
            "inferpulse.outcome": record.outcome,
            "inferpulse.reason": record.reason,
        }
    )
