"""A finished request as a fixed, small set of spans. They are built afterwards, off its path."""

from typing import Any

import msgspec

from inferpulse.common.otel.attributes import flatten, nanoseconds
from inferpulse.companion.analysis.requests.explanation import explain
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.events.published import Published
from inferpulse.schema.telemetry import PlannedSpan

_SPAN_OF_PHASE = {"admission": "queue", "queue": "queue", "prefill": "prefill", "decode": "decode"}
_SPAN_OF_FAMILY = {"prefill": "prefill", "kv_cache": "prefill", "generation": "decode"}
_SPAN_OF_KIND = {"request_queued": "queue", "request_admitted": "queue"}
# Times are rounded on their way to Unix seconds.
_SLACK_NS = 2000


def plan_spans(record: Record, provider: str) -> list[PlannedSpan]:
    """The request's own comes first."""

    def at(monotonic: float) -> int:
        return nanoseconds(record.unix_offset + monotonic)

    ended_at = record.received_at if record.ended_at is None else record.ended_at
    # With several sequences, a span runs from the first one's start to the last one's end.
    windows: dict[str, tuple[int, int]] = {}
    for phase in record.phases.listed:
        if name := _SPAN_OF_PHASE.get(phase.name):
            start, end = (
                at(phase.started_at),
                at(ended_at if phase.ended_at is None else phase.ended_at),
            )
            earlier = windows.get(name, (start, end))
            windows[name] = min(start, earlier[0]), max(end, earlier[1])
    if "decode" in windows and record.engine.sequences:  # the list of phases is capped
        last = max(sequence.ended_at or ended_at for sequence in record.engine.sequences.values())
        windows["decode"] = windows["decode"][0], at(last)

    attributes = _attributes(record, provider, windows, ended_at)
    attributes["inferpulse.explanation"] = explain(record, ended_at)
    if delays := [delay.for_timeline() for delay in record.costs.delays]:
        # The largest has attributes of its own, by which traces can be searched.
        attributes.update(flatten(msgspec.structs.asdict(delays[0]), "inferpulse.delay."))
        attributes["inferpulse.delays"] = msgspec.json.encode(delays).decode()
    if (cache := record.cache_counts) is not None:
        counts = msgspec.to_builtins(msgspec.structs.replace(cache, reused_by_size=None))
        attributes.update(flatten(counts, "inferpulse.cache."))
    request = PlannedSpan("request", at(record.received_at), at(ended_at), attributes, [])
    if record.outcome in ("failed", "timed_out"):
        request.error = record.reason or ""
    spans = {name: PlannedSpan(name, *window, {}, []) for name, window in windows.items()}
    for event in map(Published.to_event, record.events.kept):
        # On the span that it is about, if it also falls within that.
        name = _SPAN_OF_KIND.get(event.kind) or _SPAN_OF_FAMILY.get(event.family, "")
        span, time = spans.get(name, request), nanoseconds(event.time)
        if not span.start - _SLACK_NS <= time <= span.end + _SLACK_NS:
            span = request
        data = flatten(event.data)
        data["source"] = event.source
        span.events.append((event.kind, data, time))
    return [request, *spans.values()]


def _attributes(
    record: Record, provider: str, windows: dict[str, tuple[int, int]], ended_at: float
) -> dict[str, Any]:
    def seconds_in(name: str) -> float | None:
        return (windows[name][1] - windows[name][0]) / 1e9 if name in windows else None

    completed, costs = record.outcome == "completed", record.costs
    return flatten(
        {
            "gen_ai.operation.name": record.operation,
            "gen_ai.provider.name": provider,
            "gen_ai.request.model": record.http.requested_model,
            "gen_ai.request.stream": record.http.stream,
            "gen_ai.response.id": record.response.response_id,
            "gen_ai.response.model": record.response.model,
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
            "http.response.status_code": record.http.status_code,
            "url.path": record.path,
            "error.type": record.reason if record.outcome in ("failed", "timed_out") else None,
            "inferpulse.request.id": record.id,
            "inferpulse.request.client_id": record.client_id,
            "inferpulse.tenant": record.tenant,
            "gen_ai.conversation.id": record.session,
            "inferpulse.priority": record.priority,
            "inferpulse.met_targets": record.met_targets,
            "inferpulse.predicted_ttft_s": record.predicted_ttft_s,
            "inferpulse.longest_gap_s": record.longest_gap_s(ended_at),
            "inferpulse.lost_s": sum(delay.seconds for delay in costs.delays) or None,
            "inferpulse.delayed_others_s": costs.delayed_others_s,
            "inferpulse.gpu_seconds": costs.gpu_seconds,
            "inferpulse.energy_joules": costs.energy_joules,
            "inferpulse.outcome": record.outcome,
            "inferpulse.reason": record.reason,
        }
    )
