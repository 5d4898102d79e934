"""What an engine reports of a request and its sequences."""

import math

from inferpulse.companion.analysis.requests import cache_use
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.requests.sequence import Sequence, Stage
from inferpulse.companion.analysis.requests.transitions.http import admission_wait
from inferpulse.companion.analysis.requests.transitions.publishing import (
    drop_progress,
    emit,
    publish_progress,
)
from inferpulse.companion.analysis.requests.transitions.table import (
    advance_request,
    advance_sequence,
    sequence_allows,
)
from inferpulse.schema.codes import FinishReason, Source, Violation
from inferpulse.schema.engine import FINISH_REASONS, MAX_SEQUENCES, MAX_UNLISTED_SEQUENCES
from inferpulse.schema.intervals import LONG_GAP_S, keeping_longest
from inferpulse.schema.kinds import generation, kv_cache, prefill
from inferpulse.schema.kinds.diagnostic import InvariantProtocolViolation
from inferpulse.schema.kinds.request import RequestExecutionStarted, RequestQueued, RequestResumed

CONTEXT_WARNING_SHARE = 0.9


def expect_reports(record: Record, at: float) -> None:
    record.engine.expected = True


def reports_lost(record: Record, at: float) -> None:
    record.engine.reports_lost = True


def tokenization_started(record: Record, at: float) -> None:
    if _become_reporter(record) and tokenizing_for(record, at) is None:
        emit(record, prefill.PromptProcessingStarted(), "engine", at)


def tokenization_completed(record: Record, at: float, prompt_tokens: int | None) -> None:
    if _become_reporter(record):
        if prompt_tokens is not None:
            record.engine.tokenized_tokens = (record.engine.tokenized_tokens or 0) + prompt_tokens
        done = prefill.TokenizationCompleted(prompt_tokens, tokenizing_for(record, at))
        emit(record, done, "engine", at)


def tokenization_failed(record: Record, at: float, error_type: str | None) -> None:
    if _become_reporter(record):
        failed = prefill.TokenizationFailed(error_type, None, tokenizing_for(record, at))
        emit(record, failed, "engine", at)


def prompt_too_long(record: Record, at: float, prompt_tokens: int | None) -> None:
    if _become_reporter(record) and not record.engine.is_too_long:
        record.engine.is_too_long = True
        window = record.context.engine.facts.context_tokens
        emit(record, kv_cache.ContextExhausted(None, prompt_tokens, window, "prompt"), "engine", at)


def queued(record: Record, at: float, index: int, ahead: int | None) -> None:
    if sequence := _sequence_for(record, at, index, "queued"):
        if advance_sequence(sequence, "queued") is Stage.NEW:
            sequence.ahead = ahead
            record.engine.queued_at = min(record.engine.queued_at, at)
        emit(record, RequestQueued("engine", ahead, False, index), "engine", at)
    else:
        _unlisted(record, index)


def overtaken(record: Record, at: float, index: int, count: int) -> None:
    if (sequence := record.engine.sequences.get(index)) is not None:
        sequence.overtaken_by += count


def prefill_started(
    record: Record,
    at: float,
    index: int,
    prompt_tokens: int | None,
    cached_tokens: int | None,
    external_tokens: int | None,
    prompt: int | None,
) -> None:
    if not (sequence := _sequence_for(record, at, index, "prefill_started")):
        if unlisted := _unlisted(record, index):
            _set_prompt(unlisted, prompt_tokens, cached_tokens, prompt)
        return
    advance_sequence(sequence, "prefill_started")
    record.engine.prefill_at = min(record.engine.prefill_at, at)
    waiting = record.phases.current(index)
    _start_executing(record, at, None if waiting is None else max(waiting.duration(at), 0))
    emit(record, prefill.PrefillStarted(index, prompt_tokens, cached_tokens), "engine", at)
    if record.progress.published == 0:
        record.progress.due = at
    prompt_counted(record, at, index, prompt_tokens, cached_tokens, external_tokens, prompt)


def prompt_counted(
    record: Record,
    at: float,
    index: int,
    prompt_tokens: int | None,
    cached_tokens: int | None,
    external_tokens: int | None,
    prompt: int | None,
) -> None:
    """The prompt's size and cache use. Comes alone when the time of scheduling is not known."""
    if (sequence := record.engine.sequences.get(index)) is None:
        if unlisted := _unlisted(record, index):
            _set_prompt(unlisted, prompt_tokens, cached_tokens, prompt)
        return
    _set_prompt(sequence, prompt_tokens, cached_tokens, prompt)
    if cached_tokens is not None:
        _report_cache_use(record, at, sequence, cached_tokens, external_tokens)
    if prompt_tokens is not None and (window := record.context.engine.facts.context_tokens):
        room = math.floor(window * CONTEXT_WARNING_SHARE) + 1 - prompt_tokens
        sequence.context_warning_at = max(room, 0)
        if room <= 0:
            _warn_of_context_limit(record, at, sequence)


def prefill_progress(record: Record, at: float, index: int, computed_tokens: int) -> None:
    if sequence := _sequence_for(record, at, index, "prefill_progress"):
        sequence.computed_tokens = computed_tokens
        _note_progress(record, at, sequence)
    elif unlisted := _unlisted(record, index):
        unlisted.computed_tokens = computed_tokens


def preempted(record: Record, at: float, index: int, kv_usage: float | None) -> None:
    if sequence := _sequence_for(record, at, index, "preempted"):
        sequence.preempted, sequence.resumed = True, False
        sequence.preemptions += 1
        if kv_usage is not None:
            sequence.preempted_at_kv_usage = kv_usage
        emit(record, kv_cache.CacheTrim(index, kv_usage), "engine", at)
        emit(record, RequestQueued("engine", None, True, index), "engine", at)


def resumed(record: Record, at: float, index: int) -> None:
    if (sequence := _sequence_for(record, at, index, "resumed")) and sequence.preempted:
        sequence.resumed = True
        if sequence.stage is Stage.PREFILL:
            _end_preemption(record, at, sequence)


def tokens(record: Record, at: float, index: int, count: int) -> None:
    sequence = record.engine.sequences.get(index)
    if sequence is not None and sequence.stage is Stage.DECODE and not sequence.aborted:
        if at < sequence.last_token_at:
            at = sequence.last_token_at
        gap = at - sequence.last_token_at
        if gap > sequence.longest_gap_s or gap >= LONG_GAP_S:
            _note_gap(record, at, sequence, count)
        record.context.observe_token_gap(gap, count, 1)
        if sequence.preempted and _token_shows_resuming(record, sequence):
            _end_preemption(record, at, sequence)
    elif sequence := _sequence_for(record, at, index, "tokens"):
        _start_decoding(record, at, sequence)
    else:
        if unlisted := _unlisted(record, index):
            unlisted.is_prefilled = True
            unlisted.output_tokens += count
            record.engine.tokens += count
            record.progress.engine_updates += 1
        return
    sequence.last_token_at = at
    sequence.output_tokens += count
    record.engine.tokens += count
    _note_progress(record, at, sequence)
    if 0 < sequence.context_warning_at <= sequence.output_tokens:
        _warn_of_context_limit(record, at, sequence)


def finished(record: Record, at: float, index: int, reason: str | None) -> None:
    listed = _sequence_for(record, at, index, "finished")
    if not (sequence := listed or _unlisted(record, index)):
        return
    record.engine.open_sequences -= 1
    if reason in ("abort", "error"):
        sequence.aborted, sequence.ended_at = True, at
        record.phases.end(sequence.index, at)
        return
    sequence.is_prefilled = True
    if listed is None:
        sequence.stage = Stage.DONE
        return
    finish_reason, condition = (
        FINISH_REASONS.get(reason, ("other", None)) if reason else (None, None)
    )
    if sequence.stage is Stage.DECODE:
        window = record.context.engine.facts.context_tokens
        used = (sequence.prompt_tokens or 0) + sequence.output_tokens
        if finish_reason in ("stop", "tool_calls"):
            emit(record, generation.StopConditionReached(index, condition), "engine", at)
        elif finish_reason == "length" and window and used >= window:
            emit(record, kv_cache.ContextExhausted(index, used, window, "generation"), "engine", at)
    complete_sequence(record, at, sequence, finish_reason, "engine")


def cache_recorded(record: Record, at: float, index: int, tokens: int) -> None:
    emit(record, kv_cache.CacheRecordCompleted(index=index, tokens=tokens), "engine", at)


def media_started(record: Record, at: float, index: int, items: int) -> None:
    if (sequence := record.engine.sequences.get(index)) and sequence.active:
        if not sequence.media_items:
            sequence.media_started_at = at
            emit(record, prefill.MediaPrefillStarted(index, items), "engine", at)
        sequence.media_items += items


def media_completed(record: Record, at: float, index: int, source: Source = "engine") -> None:
    if (sequence := record.engine.sequences.get(index)) and (items := sequence.media_items):
        sequence.media_items = 0
        done = prefill.MediaPrefillCompleted(index, items, at - sequence.media_started_at)
        emit(record, done, source, at)


def violation(record: Record, at: float, index: int | None, what: Violation, report: str) -> None:
    emit(record, InvariantProtocolViolation(what, report, index), "tracker", at)


def complete_sequence(
    record: Record, at: float, sequence: Sequence, reason: FinishReason | None, source: Source
) -> None:
    stage = advance_sequence(sequence, "finished")
    sequence.finish_reason, sequence.ended_at = reason, at
    record.phases.end(sequence.index, at)
    if stage is Stage.PREFILL:
        _complete_prefill(record, at, sequence, source)
    elif stage is Stage.DECODE:
        if not any(other.stage is Stage.DECODE for other in record.engine.sequences.values()):
            drop_progress(record)
        completed = generation.GenerationCompleted(
            index=sequence.index,
            output_tokens=sequence.output_tokens,
            duration_s=at - sequence.first_token_at,
            longest_gap_s=sequence.longest_gap_s or None,
            finish_reason=reason,
            time_per_output_token_s=sequence.time_per_token_s,
        )
        emit(record, completed, source, at)


def tokenizing_for(record: Record, at: float) -> float | None:
    """`None` unless the request is being tokenized."""
    phase = record.phases.current(None)
    return phase.duration(at) if phase is not None and phase.name == "tokenize" else None


def _become_reporter(record: Record) -> bool:
    """An engine that first reports after the wire's first token is too late to be the source."""
    if record.reporter != "engine":
        record.context.engine.reports_requests = True
        if record.reporter is None:
            record.reporter = "engine"
            record.phases.drop_wire_phases()
    return record.reporter == "engine"


def _sequence_for(record: Record, at: float, index: int, report: str) -> Sequence | None:
    """The sequence, if the table lets this report apply to it."""
    if not _become_reporter(record):
        return None
    engine = record.engine
    sequence = engine.sequences.get(index)
    if sequence is None:
        if len(engine.sequences) >= MAX_SEQUENCES:
            return None
        sequence = Sequence(index, prompt=index)
    if sequence.aborted:
        return None
    if not sequence_allows(sequence, report):
        late = sequence.stage is Stage.DONE
        violation(record, at, index, "after_finish" if late else "out_of_order", report)
        return None
    engine.open_sequences += index not in engine.sequences
    engine.sequences[index] = sequence
    return sequence


def _unlisted(record: Record, index: int) -> Sequence | None:
    """The sequence, if it is one of those that are only counted, and has not ended."""
    engine = record.engine
    if len(engine.sequences) < MAX_SEQUENCES or index in engine.sequences:
        return None
    engine.unlisted = engine.unlisted or {}
    if (sequence := engine.unlisted.get(index)) is None:
        if len(engine.unlisted) >= MAX_UNLISTED_SEQUENCES:
            engine.reports_lost = True
            return None
        sequence = engine.unlisted[index] = Sequence(index, prompt=index)
        engine.open_sequences += 1
    return sequence if sequence.active else None


def _set_prompt(
    sequence: Sequence, prompt_tokens: int | None, cached_tokens: int | None, prompt: int | None
) -> None:
    sequence.prompt = sequence.index if prompt is None else prompt
    sequence.prompt_tokens = prompt_tokens
    sequence.cached_tokens = sequence.computed_tokens = cached_tokens


def _start_executing(record: Record, at: float, engine_wait: float | None) -> None:
    if advance_request(record, "execution_started"):
        waits = [wait for wait in (engine_wait, admission_wait(record, at)) if wait is not None]
        emit(record, RequestExecutionStarted(sum(waits) if waits else None), "engine", at)


def _note_gap(record: Record, at: float, sequence: Sequence, tokens: int) -> None:
    gap = at - sequence.last_token_at
    sequence.longest_gap_s = max(sequence.longest_gap_s, gap)
    record.context.note_long_token_gap(record.id, gap / tokens)
    if gap >= LONG_GAP_S:
        sequence.long_gaps = keeping_longest(sequence.long_gaps, sequence.last_token_at, at)


def _token_shows_resuming(record: Record, sequence: Sequence) -> bool:
    """Under an adapter's hooks a token that was already in flight can follow the preemption, but
    there `resumed` is always reported."""
    return sequence.resumed or record.context.engine.facts.hooks is None


def _end_preemption(record: Record, at: float, sequence: Sequence) -> None:
    sequence.preempted = False
    emit(record, RequestResumed(sequence.index), "engine", at)


def _start_decoding(record: Record, at: float, sequence: Sequence) -> None:
    advance_sequence(sequence, "tokens")
    if sequence.preempted and _token_shows_resuming(record, sequence):
        _end_preemption(record, at, sequence)
    sequence.first_token_at = at
    _start_executing(record, at, None)
    _complete_prefill(record, at, sequence, "engine")
    emit(record, generation.GenerationStarted(sequence.index), "engine", at)
    if record.first_token_at is None:
        record.first_token_at = record.progress.due = at
        first = generation.FirstTokenProduced(at - record.received_at, sequence.index)
        emit(record, first, "engine", at)


def _complete_prefill(record: Record, at: float, sequence: Sequence, source: Source) -> None:
    media_completed(record, at, sequence.index, source)
    if record.progress.sequence is sequence:
        drop_progress(record)
    sequence.computed_tokens, sequence.is_prefilled = sequence.prompt_tokens, True
    duration = record.phases.time_in("prefill", sequence.index, at)
    done = prefill.PrefillCompleted(sequence.index, sequence.prompt_tokens, duration)
    emit(record, done, source, at)


def _note_progress(record: Record, at: float, sequence: Sequence) -> None:
    record.progress.engine_updates += 1
    record.progress.sequence = sequence
    if at >= record.progress.due:
        publish_progress(record, at)


def _report_cache_use(
    record: Record, at: float, sequence: Sequence, cached: int, external: int | None
) -> None:
    index, prompt, block = (
        sequence.index,
        sequence.prompt_tokens,
        record.context.engine.facts.block_size,
    )
    local = max(cached - (external or 0), 0)
    emit(record, cache_use.classify(cache_use.LOOKUP, index, prompt, local, block), "engine", at)
    # Further choices of one prompt reuse the first one's work, which says nothing of the cache.
    if not any(
        other is not sequence and other.prompt == sequence.prompt and other.prompt_tokens
        for other in record.engine.sequences.values()
    ):
        emit(
            record,
            cache_use.classify(cache_use.RESTORE, index, prompt, cached, block),
            "engine",
            at,
        )
    if cached:
        emit(record, kv_cache.PrefixRestored(index, cached, external), "engine", at)


def _warn_of_context_limit(record: Record, at: float, sequence: Sequence) -> None:
    sequence.context_warning_at = 0
    used = (sequence.prompt_tokens or 0) + sequence.output_tokens
    window = record.context.engine.facts.context_tokens
    emit(
        record, kv_cache.ContextCapacityApproachingLimit(sequence.index, used, window), "engine", at
    )
