"""A record as the timeline that `/pulse/requests` serves."""

from msgspec.structs import asdict

from inferpulse.companion.analysis.requests.explanation import explain
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.requests.targets import cause_of_miss
from inferpulse.schema.admission import Refused
from inferpulse.schema.timeline import SavedEvent, Timeline


def brief_timeline(record: Record, now: float) -> Timeline:
    """The part that is quick to make: what requests are chosen by, and their tokens."""
    counts, node = record.counts, record.context.node
    return Timeline(
        id=record.id,
        client_id=record.client_id,
        response_id=record.response.response_id,
        node=node.name,
        node_id=node.id,
        tenant=record.tenant,
        session=record.session,
        priority=record.priority,
        received_at=record.unix_offset + record.received_at,
        path=record.path,
        operation=record.operation,
        model=record.model,
        stream=record.http.stream,
        status_code=record.http.status_code,
        outcome=record.outcome,
        reason=record.reason,
        ttft_s=record.ttft_s,
        duration_s=record.duration(now),
        input_tokens=record.input_tokens,
        output_tokens=counts.output,
        cached_tokens=counts.cached,
    )


def timeline_of(record: Record, now: float, *, with_events: bool) -> Timeline:
    """Get it from `Attribution.timelines`, which first works out the costs."""
    one, costs = brief_timeline(record, now), record.costs
    one.time_per_output_token_s = record.time_per_output_token_s
    one.predicted_ttft_s = record.predicted_ttft_s
    one.refusal = record.http.rule if isinstance(record.http.rule, Refused) else None
    one.met_targets, one.miss_cause = record.met_targets, cause_of_miss(record)
    one.chunks, one.unparsed = record.response.chunks or None, record.response.unparsed
    if sequences := record.engine.sequences.values():
        one.preemptions = sum(sequence.preemptions for sequence in sequences)
    one.phases = record.phases.for_timeline(record.received_at, now)
    one.longest_gap_s = record.longest_gap_s(now)
    one.cache = record.cache_counts
    one.delays = [delay.for_timeline() for delay in costs.delays]
    one.delayed_others_s = costs.delayed_others_s
    one.gpu_seconds, one.energy_joules = costs.gpu_seconds, costs.energy_joules
    one.explanation, one.advice = explain(record, now), costs.advice
    if with_events:
        one.events = [SavedEvent(**asdict(event.to_event())) for event in record.events.kept]
        one.omitted_events = record.events.omitted
    return one
