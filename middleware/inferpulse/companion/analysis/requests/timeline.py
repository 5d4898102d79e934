"""A record as the JSON that `/pulse/requests` serves."""

from typing import Any

from inferpulse.companion.analysis.requests.explanation import explain
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.requests.targets import cause_of_miss


def timeline_of(record: Record, now: float, *, with_events: bool) -> dict[str, Any]:
    """Get it from `Attribution.timelines`, which first works out the costs."""
    sequences, costs = record.engine.sequences.values(), record.costs
    timeline: dict[str, Any] = {
        "id": record.id,
        "client_id": record.client_id,
        "response_id": record.response.response_id,
        "node": record.context.node.name,
        "node_id": record.context.node.id,
        "tenant": record.tenant,
        "priority": record.priority,
        "received_at": record.unix_offset + record.received_at,
        "path": record.path,
        "operation": record.operation,
        "model": record.model,
        "stream": record.http.stream,
        "status_code": record.http.status_code,
        "outcome": record.outcome,
        "reason": record.reason,
        "ttft_s": record.ttft_s,
        "time_per_output_token_s": record.time_per_output_token_s,
        "predicted_ttft_s": record.predicted_ttft_s,
        "met_targets": record.met_targets,
        "miss_cause": cause_of_miss(record),
        "duration_s": record.duration(now),
        "input_tokens": record.input_tokens,
        "output_tokens": record.output_tokens,
        "cached_tokens": record.cached_tokens,
        "chunks": record.response.chunks or None,
        "preemptions": sum(sequence.preemptions for sequence in sequences) if sequences else None,
        "unparsed": record.response.unparsed,
        "phases": record.phases.as_json(record.received_at, now),
        "longest_gap_s": record.longest_gap_s(now),
        "delays": [delay.as_json() for delay in costs.delays],
        "delayed_others_s": costs.delayed_others_s,
        "gpu_seconds": costs.gpu_seconds,
        "energy_joules": costs.energy_joules,
        "explanation": explain(record, now),
        "advice": costs.advice,
    }
    if with_events:
        timeline["events"] = [event.to_event() for event in record.events.kept]
        timeline["omitted_events"] = record.events.omitted
    return timeline
