"""Deciding a request's one outcome, and closing every phase that is still open."""

from typing import Any, NamedTuple

from inferpulse.events.codes import Outcome, Reason, RejectReason, Source
from inferpulse.events.kinds import generation, kv_cache, prefill, request
from inferpulse.requests import engine_reports, wire_reports
from inferpulse.requests.record import Record
from inferpulse.requests.sequence import Sequence, Stage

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
_REJECTIONS: dict[int, RejectReason] = {
    401: "unauthorized",
    403: "unauthorized",
    404: "not_found",
    429: "overloaded",
}


class Verdict(NamedTuple):
    outcome: Outcome
    reason: Reason | None
    source: Source = "wire"


def judge_answer(record: Record) -> Verdict:
    """The outcome of a response that reached its end marker, an error or its last byte."""
    status, answer = record.status_code or 0, record.answer
    refused = status >= 400 or answer.error is not None
    if refused and record.engine_refusal is not None and not record.executing:
        return Verdict("rejected", record.engine_refusal, "engine")
    if status >= 500:
        return judge_failure(record, "exception" if record.error_type else "server_error")
    if status >= 400:
        too_long = answer.context_exhausted
        reason = "context_length" if too_long else _REJECTIONS.get(status, "bad_request")
        return Verdict("rejected", reason)
    if status >= 300:
        return Verdict("rejected", "redirected")
    if answer.error is not None or record.engine_failure in ("engine_abort", "engine_error"):
        return judge_failure(record, answer.error)
    if record.engine_failure is not None and any(s.active for s in record.sequences.values()):
        return judge_failure(record, None)
    reasons = (sequence.finish_reason for sequence in record.sequences.values())
    return Verdict("completed", answer.finish_reason or next(filter(None, reasons), None))


def judge_failure(record: Record, seen_on_wire: Reason | None) -> Verdict:
    """The engine knows the cause better than the wire, which only sees the effect."""
    if record.engine_failure is not None:
        return Verdict("failed", record.engine_failure, "engine")
    return Verdict("failed", seen_on_wire)


def settle(record: Record, at: float, verdict: Verdict) -> bool:
    """Fix the outcome. Returns false, and changes nothing, if it is already fixed."""
    if record.outcome is not None:
        return False
    outcome, reason, source = verdict
    record.outcome, record.reason, record.ended_at = outcome, reason, at
    if outcome != "rejected":
        wire_reports.start_executing(record)
    record.drop_progress()
    _close_preparation(record, at, verdict)
    for sequence in record.sequences.values():
        if sequence.stage is not Stage.DONE:
            _close_sequence(record, at, sequence, verdict)
    if not record.engine_bound:
        _close_wire(record, at, verdict)
    record.emit(_outcome_event(record, at, outcome), source, at)
    return True


def _close_preparation(record: Record, at: float, verdict: Verdict) -> None:
    if record.admission is not None and record.admission.ended_at is None:
        record.admission.ended_at = at
    if (duration := engine_reports.end_tokenizing(record, at)) is None:
        return
    if verdict.outcome == "completed":
        record.emit(prefill.TokenizationCompleted(None, duration), "tracker", at)
    else:
        record.emit(prefill.TokenizationFailed(None, verdict.reason, duration), "tracker", at)


def _close_sequence(record: Record, at: float, sequence: Sequence, verdict: Verdict) -> None:
    outcome, reason, _ = verdict
    if outcome == "completed":
        finish_reason = record.answer.finish_reason
        engine_reports.complete_sequence(record, at, sequence, finish_reason, "tracker")
        return
    stage, sequence.stage = sequence.stage, Stage.DONE
    sequence.ended_at = at if sequence.ended_at is None else sequence.ended_at
    record.enter_phase(sequence, None, at)
    index = sequence.index
    if sequence.media_items:
        media = prefill.MediaPrefillFailed(index, sequence.media_items, record.error_type, reason)
        record.emit(media, "tracker", at)
    if stage is Stage.PREFILL:
        left = outcome in ("cancelled", "timed_out")
        kind = prefill.PrefillCancelled if left else prefill.PrefillFailed
        position = index, sequence.prompt_tokens, sequence.computed_tokens
        record.emit(kind(*position, sequence.spent.get("prefill"), reason), "tracker", at)
    elif stage is Stage.DECODE:
        interrupted = _GENERATION_EVENTS[outcome](
            index=index,
            output_tokens=sequence.output_tokens,
            duration_s=sequence.ended_at - sequence.first_token_at,
            longest_gap_s=sequence.longest_gap_s or None,
            reason=reason,
        )
        record.emit(interrupted, "tracker", at)


def _close_wire(record: Record, at: float, verdict: Verdict) -> None:
    answer = record.answer
    if verdict.outcome == "completed":
        wire_reports.answer_completed(record, at)
    elif record.wire_generating and answer.first_chunk_at is not None:
        interrupted = _GENERATION_EVENTS[verdict.outcome](
            output_tokens=answer.output_tokens,
            chunks=answer.chunks,
            duration_s=at - answer.first_chunk_at,
            longest_gap_s=answer.longest_gap_s or None,
            reason=verdict.reason,
        )
        record.emit(interrupted, "tracker", at)
    elif answer.context_exhausted:
        record.emit(kv_cache.ContextExhausted(during="prompt"), "wire", at)


def _outcome_event(record: Record, at: float, outcome: Outcome) -> request.RequestEnded:
    event: request.RequestEnded = _OUTCOME_EVENTS[outcome](
        record.operation,
        record.model,
        record.status_code,
        at - record.received_at,
        record.ttft_s,
        record.input_tokens,
        record.output_tokens,
        record.cached_tokens,
        record.answer.unparsed,
        record.reason,
    )
    if isinstance(event, request.RequestFailed):
        event.error_type, event.error_code = record.error_type, record.answer.error_code
    elif isinstance(event, request.RequestCompleted):
        event.time_per_output_token_s = _time_per_output_token(record, at)
    return event


def _time_per_output_token(record: Record, at: float) -> float | None:
    if not record.engine_tokens:
        return wire_reports.time_per_output_token(record, at)
    # Choices decode side by side, so each one's time is set against its own tokens.
    decoded = [sequence for sequence in record.sequences.values() if sequence.output_tokens > 1]
    gaps = sum(sequence.output_tokens - 1 for sequence in decoded)
    return sum(s.last_token_at - s.first_token_at for s in decoded) / gaps if gaps else None
