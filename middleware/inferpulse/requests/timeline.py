"""A record as the JSON that `/pulse/requests` serves."""

from typing import Any

from inferpulse.requests.explanation import explain
from inferpulse.requests.record import Record


def timeline_of(record: Record, now: float, *, with_events: bool) -> dict[str, Any]:
    """Call it through `RequestStore.timeline`, which holds the lock."""
    sequences = record.engine.sequences.values()
    timeline: dict[str, Any] = {
        "id": record.id,
        "client_id": record.client_id,
        "response_id": record.response.response_id,
        "received_at": record.unix_offset + record.received_at,
        "path": record.path,
        "operation": record.operation,
        "model": record.model,
        "stream": record.http.stream,
        "status_code": record.http.status_code,
        "outcome": record.outcome,
        "reason": record.reason,
        "ttft_s": record.ttft_s,
        "duration_s": record.duration(now),
        "input_tokens": record.input_tokens,
        "output_tokens": record.output_tokens,
        "cached_tokens": record.cached_tokens,
        "chunks": record.response.chunks or None,
        "preemptions": sum(sequence.preemptions for sequence in sequences) if sequences else None,
        "unparsed": record.response.unparsed,
        "phases": record.phases.as_json(record.received_at, now),
        "explanation": explain(record, now),
    }
    if with_events:
        timeline["events"] = list(record.events.kept)
        timeline["omitted_events"] = record.events.omitted
    return timeline
