"""A request's end: its outcome, and the last event of each phase that is open."""

from typing import Any

from inferpulse.companion.analysis.requests import cache_use
from inferpulse.companion.analysis.requests.counts import count_tokens
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.requests.sequence import Sequence, Stage
from inferpulse.companion.analysis.requests.targets import judge
from inferpulse.companion.analysis.requests.transitions import engine, http
from inferpulse.companion.analysis.requests.transitions.publishing import drop_progress, emit
from inferpulse.companion.analysis.requests.transitions.table import (
    advance_request,
    advance_sequence,
)
from inferpulse.schema.codes import Outcome
from inferpulse.schema.facts import Ended
from inferpulse.schema.fault import classify_failure
from inferpulse.schema.kinds import generation, kv_cache, prefill, request
from inferpulse.schema.tenants import NO_TARGETS

_OUTCOME_EVENTS: dict[Outcome, Any] = {
    "completed": request.RequestCompleted,
    "failed": request.RequestFailed,
    "cancelled": request.RequestCancelled,
    "timed_out": request.RequestTimedOut,
    "rejected": request.RequestRejected,
}
_GENERATION_EVENTS: dict[Outcome, type[generation.GenerationInterrupted]] = {
    "failed": generation.GenerationFailed,
    "rejected": generation.GenerationFailed,
    "cancelled": generation.GenerationCancelled,
    "timed_out": generation.GenerationTimedOut,
}


def lose(record: Record, at: float) -> None:
    """Nothing more will be heard of it, so it never gets an outcome."""
    record.ended_at = max(at, record.received_at)
    if record.targets != NO_TARGETS:
        record.met_targets, record.miss = False, "answer"


def end(record: Record, ending: Ended) -> None:
    at = max(ending.at, record.events.latest_at)
    record.response, record.error_type = ending.response, ending.error_type
    if ending.outcome != "rejected":
        http.start_executing(record)
    advance_request(record, "ended")
    record.outcome, record.reason, record.ended_at = ending.outcome, ending.reason, at
    record.answered_at, record.http.status_code = ending.answered_at, ending.status_code
    record.final_counts = count_tokens(record)
    record.engine.unlisted, record.engine.open_sequences = None, 0
    drop_progress(record)
    if record.reporter == "engine":
        _close_tokenizing(record, at, ending)
        for sequence in record.engine.sequences.values():
            if sequence.stage is not Stage.DONE:
                _close_sequence(record, at, sequence, ending)
    else:
        _close_wire(record, at, ending)
    if record.targets != NO_TARGETS:
        record.met_targets, record.miss = judge(record, record.time_per_output_token_s)
    emit(record, _outcome_event(record, at, ending.outcome), ending.source, at)


def _close_tokenizing(record: Record, at: float, ending: Ended) -> None:
    if (duration := engine.tokenizing_for(record, at)) is None:
        return
    if ending.outcome == "completed":
        emit(record, prefill.TokenizationCompleted(None, duration), "tracker", at)
    else:
        emit(record, prefill.TokenizationFailed(None, ending.reason, duration), "tracker", at)


def _close_sequence(record: Record, at: float, sequence: Sequence, ending: Ended) -> None:
    outcome, reason = ending.outcome, ending.reason
    if outcome == "completed":
        finish_reason = record.response.finish_reason
        engine.complete_sequence(record, at, sequence, finish_reason, "tracker")
        return
    stage = advance_sequence(sequence, "finished")
    sequence.ended_at = at if sequence.ended_at is None else sequence.ended_at
    index = sequence.index
    if sequence.media_items:
        media = prefill.MediaPrefillFailed(index, sequence.media_items, record.error_type, reason)
        emit(record, media, "tracker", at)
    if stage is Stage.PREFILL:
        left = outcome in ("cancelled", "timed_out")
        kind = prefill.PrefillCancelled if left else prefill.PrefillFailed
        position = index, sequence.prompt_tokens, sequence.computed_tokens
        duration = record.phases.time_in("prefill", index, at)
        emit(record, kind(*position, duration, reason), "tracker", at)
    elif stage is Stage.DECODE:
        interrupted = _GENERATION_EVENTS[outcome](
            index=index,
            output_tokens=sequence.output_tokens,
            duration_s=sequence.ended_at - sequence.first_token_at,
            longest_gap_s=sequence.longest_gap_s or None,
            reason=reason,
        )
        emit(record, interrupted, "tracker", at)


def _close_wire(record: Record, at: float, ending: Ended) -> None:
    response = record.response
    if ending.outcome == "completed":
        _complete_wire(record, at)
    elif record.reporter == "wire" and response.first_chunk_at is not None:
        interrupted = _GENERATION_EVENTS[ending.outcome](
            output_tokens=record.output_tokens,
            chunks=response.chunks,
            duration_s=at - response.first_chunk_at,
            longest_gap_s=response.longest_gap_s or None,
            reason=ending.reason,
        )
        emit(record, interrupted, "tracker", at)
    elif response.context_exhausted:
        emit(record, kv_cache.ContextExhausted(during="prompt"), "wire", at)


def _complete_wire(record: Record, at: float) -> None:
    """Report what only the end of a response shows: usage and why it stopped."""
    response = record.response
    if record.cached_tokens is not None:
        block_size = record.context.engine.facts.block_size
        use = None, record.input_tokens, record.cached_tokens, block_size
        emit(record, cache_use.classify(cache_use.RESTORE, *use), "wire", at)
    generated = record.reporter == "wire" or response.finish_reason or response.output_tokens
    if record.operation == "embeddings" or not generated:
        return
    if response.context_exhausted:
        emit(record, kv_cache.ContextExhausted(during="generation"), "wire", at)
    elif response.finish_reason in ("stop", "tool_calls"):
        emit(record, generation.StopConditionReached(None, response.stop_condition), "wire", at)
    completed = generation.GenerationCompleted(
        output_tokens=record.output_tokens,
        chunks=response.chunks or None,
        duration_s=None if response.first_chunk_at is None else at - response.first_chunk_at,
        longest_gap_s=response.longest_gap_s or None,
        finish_reason=response.finish_reason,
        time_per_output_token_s=record.wire_time_per_output_token(at),
    )
    emit(record, completed, "wire", at)


def _outcome_event(record: Record, at: float, outcome: Outcome) -> request.RequestEnded:
    event: request.RequestEnded = _OUTCOME_EVENTS[outcome](
        record.operation,
        record.model,
        record.http.status_code,
        at - record.received_at,
        record.ttft_s,
        record.input_tokens,
        record.output_tokens,
        record.cached_tokens,
        record.response.unparsed,
        record.tenant,
        record.met_targets,
        record.reason,
    )
    if isinstance(event, request.RequestFailed):
        event.error_type, event.error_code = record.error_type, record.response.error_code
        event.fault = classify_failure(
            record.reason, record.http.status_code, record.response.fault, record.error_type
        )
    elif isinstance(event, request.RequestCompleted):
        event.time_per_output_token_s = record.time_per_output_token_s
    return event
