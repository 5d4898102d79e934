"""A record as the JSON that `/pulse/requests` serves."""

from typing import Any

from inferpulse.events.bus import Bus
from inferpulse.requests.explanation import explain
from inferpulse.requests.record import Record
from inferpulse.requests.sequence import Phase


def duration_of(record: Record, now: float) -> float:
    """So far, for a request in flight."""
    return (now if record.ended_at is None else record.ended_at) - record.received_at


def phases_of(record: Record) -> list[Phase]:
    """The phases that were reported, or without an engine the two that the wire can tell apart."""
    phases = list(record.phases)
    if record.engine_bound or record.handed_at is None or record.outcome == "rejected":
        return phases
    first_at = record.first_token_at
    waited_until = record.ended_at if first_at is None else first_at
    phases.append(Phase("wait", None, record.handed_at, waited_until))
    if first_at is not None:
        phases.append(Phase("decode", None, first_at, record.ended_at))
    return phases


def timeline_of(record: Record, bus: Bus, *, with_events: bool = True) -> dict[str, Any]:
    with bus.lock:
        now = bus.clock.monotonic()
        phases = phases_of(record)
        timeline: dict[str, Any] = {
            "id": record.id,
            "client_id": record.client_id,
            "response_id": record.answer.response_id,
            "received_at": bus.unix_time(record.received_at),
            "path": record.path,
            "operation": record.operation,
            "model": record.model,
            "stream": record.stream,
            "status_code": record.status_code,
            "outcome": record.outcome,
            "reason": record.reason,
            "ttft_s": record.ttft_s,
            "duration_s": duration_of(record, now),
            "input_tokens": record.input_tokens,
            "output_tokens": record.output_tokens,
            "cached_tokens": record.cached_tokens,
            "chunks": record.answer.chunks or None,
            "preemptions": _preemptions(record),
            "unparsed": record.answer.unparsed,
            "phases": [_phase_json(phase, record, now) for phase in phases],
            "explanation": explain(record, phases, now),
        }
        if with_events:
            timeline["events"] = list(record.events)
            timeline["omitted_events"] = record.omitted_events
        return timeline


def _preemptions(record: Record) -> int | None:
    sequences = record.sequences.values()
    return sum(sequence.preemptions for sequence in sequences) if sequences else None


def _phase_json(phase: Phase, record: Record, now: float) -> dict[str, Any]:
    return {
        "name": phase.name,
        "index": phase.index,
        "start_s": phase.started_at - record.received_at,
        "duration_s": (now if phase.ended_at is None else phase.ended_at) - phase.started_at,
        "open": phase.ended_at is None,
    }
