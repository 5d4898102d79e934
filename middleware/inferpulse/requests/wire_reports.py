"""The state machine for what the node and the wire see: (record, time, fact) in, events out."""

from inferpulse.events.kinds import generation, kv_cache, prefill
from inferpulse.events.kinds.request import (
    RequestAdmitted,
    RequestExecutionStarted,
    RequestQueued,
    RequestReceived,
)
from inferpulse.requests import cache_use
from inferpulse.requests.record import Record

# How long an engine has to claim a request before the wire says that execution began.
ENGINE_CLAIM_S = 0.25


def received(record: Record) -> None:
    arrival = RequestReceived(record.path, record.operation, record.client_id)
    record.emit(arrival, "wire", record.received_at)


def queued(record: Record, at: float, ahead: int) -> None:
    record.admission = record.open_phase("admission", None, at)
    record.admission_ahead = ahead
    record.emit(RequestQueued("admission", ahead), "node", at)


def admitted(record: Record, at: float) -> None:
    if record.admission is not None:
        record.admission.ended_at = at
    record.handed_at = at
    record.emit(RequestAdmitted(_admission_wait(record) or 0.0), "node", at)


def answer_began(record: Record, at: float) -> None:
    if not _engine_expected(record):
        start_executing(record)


def answer_advanced(record: Record, at: float) -> None:
    """The reader has seen the first output, or progress is due."""
    first_at = record.answer.first_chunk_at
    if record.engine_bound or first_at is None:
        return
    if not record.wire_generating:
        start_executing(record)
        record.wire_generating = True
        record.first_token_at = first_at
        record.emit(prefill.PrefillCompleted(None, record.answer.input_tokens), "wire", first_at)
        record.emit(generation.GenerationStarted(), "wire", first_at)
        first = generation.FirstTokenProduced(first_at - record.received_at)
        record.emit(first, "wire", first_at)
    if at >= record.progress_due:
        record.publish_progress(at)


def time_passed(record: Record, now: float) -> None:
    if not record.executing and not _engine_expected(record):
        if record.handed_at is not None and now - record.handed_at >= ENGINE_CLAIM_S:
            start_executing(record)
    elif now >= record.progress_due:
        record.publish_progress(now)


def start_executing(record: Record) -> None:
    if not (record.executing or record.engine_bound or record.handed_at is None):
        record.executing = True
        record.emit(RequestExecutionStarted(_admission_wait(record)), "wire", record.handed_at)


def answer_completed(record: Record, at: float) -> None:
    """Report what only the end of an answer shows: usage and why it stopped."""
    answer = record.answer
    if answer.cached_tokens is not None:
        use = None, answer.input_tokens, answer.cached_tokens, record.context.block_size
        record.emit(cache_use.grade(cache_use.RESTORE, *use), "wire", at)
    generated = record.wire_generating or answer.finish_reason or answer.output_tokens
    if record.operation == "embeddings" or not generated:
        return
    if answer.context_exhausted:
        record.emit(kv_cache.ContextExhausted(during="generation"), "wire", at)
    elif answer.finish_reason in ("stop", "tool_calls"):
        record.emit(generation.StopConditionReached(None, answer.stop_condition), "wire", at)
    completed = generation.GenerationCompleted(
        output_tokens=answer.output_tokens,
        chunks=answer.chunks or None,
        duration_s=None if answer.first_chunk_at is None else at - answer.first_chunk_at,
        longest_gap_s=answer.longest_gap_s or None,
        finish_reason=answer.finish_reason,
        time_per_output_token_s=time_per_output_token(record, at),
    )
    record.emit(completed, "wire", at)


def time_per_output_token(record: Record, ended_at: float) -> float | None:
    """OpenTelemetry's definition: the time after the first token, over the further tokens."""
    first_at, count = record.answer.first_chunk_at, record.answer.output_tokens
    if first_at is None or count is None or count < 2:
        return None
    return (ended_at - first_at) / (count - 1)


def _engine_expected(record: Record) -> bool:
    return record.handle_taken or record.context.engine_seen


def _admission_wait(record: Record) -> float | None:
    if record.admission is None or record.admission.ended_at is None:
        return None
    return record.admission.ended_at - record.admission.started_at
