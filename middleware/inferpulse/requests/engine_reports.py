"""The state machine for what an engine reports: (record, time, report) in, events out."""

import math

from inferpulse.events.codes import FinishReason, RejectReason, Source, Violation
from inferpulse.events.kinds import generation, kv_cache, prefill
from inferpulse.events.kinds.diagnostic import InvariantProtocolViolation
from inferpulse.events.kinds.request import RequestExecutionStarted, RequestQueued
from inferpulse.events.payload import Payload
from inferpulse.requests import cache_use
from inferpulse.requests.record import MAX_SEQUENCES, Record
from inferpulse.requests.sequence import ALLOWED_IN, ENDINGS, Sequence, Stage

CONTEXT_WARNING_SHARE = 0.9


def tokenization_started(record: Record, at: float) -> None:
    if _bind(record) and record.tokenizing is None:
        record.tokenizing = record.open_phase("tokenize", None, at)
        record.emit(prefill.PromptProcessingStarted(), "engine", at)


def tokenization_completed(record: Record, at: float, prompt_tokens: int | None) -> None:
    if _bind(record):
        if prompt_tokens is not None:
            record.tokenized_tokens = (record.tokenized_tokens or 0) + prompt_tokens
        done = prefill.TokenizationCompleted(prompt_tokens, end_tokenizing(record, at))
        record.emit(done, "engine", at)


def tokenization_failed(record: Record, at: float, error_type: str | None) -> None:
    if _bind(record):
        failed = prefill.TokenizationFailed(error_type, None, end_tokenizing(record, at))
        record.emit(failed, "engine", at)


def prompt_too_long(record: Record, at: float, prompt_tokens: int | None) -> None:
    if _bind(record) and record.engine_refusal is None:
        end_tokenizing(record, at)
        record.engine_refusal = "context_length"
        window = record.context.context_tokens
        record.emit(kv_cache.ContextExhausted(None, prompt_tokens, window, "prompt"), "engine", at)


def refused(record: Record, at: float, reason: RejectReason) -> None:
    record.engine_refusal = reason


def queued(record: Record, at: float, index: int, ahead: int | None) -> None:
    if sequence := _admit_report(record, at, index, "queued"):
        if sequence.stage is Stage.NEW:
            sequence.ahead = ahead
            record.enter_phase(sequence, "queue" if record.context.sees_scheduling else "wait", at)
        sequence.stage = Stage.QUEUED
        record.emit(RequestQueued("engine", ahead, False, index), "engine", at)


def prefill_started(
    record: Record,
    at: float,
    index: int,
    prompt_tokens: int | None,
    cached_tokens: int | None,
    external_tokens: int | None,
    prompt: int | None,
) -> None:
    if not (sequence := _admit_report(record, at, index, "prefill_started")):
        return
    sequence.stage = Stage.PREFILL
    if sequence.phase is not None:
        sequence.phase.name = "queue"
    record.enter_phase(sequence, "prefill", at)
    _start_executing(record, sequence, at)
    record.emit(prefill.PrefillStarted(index, prompt_tokens, cached_tokens), "engine", at)
    if record.progress_published == 0:
        record.progress_due = at
    prompt_known(record, at, index, prompt_tokens, cached_tokens, external_tokens, prompt)


def prompt_known(
    record: Record,
    at: float,
    index: int,
    prompt_tokens: int | None,
    cached_tokens: int | None,
    external_tokens: int | None,
    prompt: int | None,
) -> None:
    """The prompt's size and cache use. Comes alone when the time of scheduling is not known."""
    if (sequence := record.sequences.get(index)) is None:
        return
    sequence.prompt = index if prompt is None else prompt
    sequence.prompt_tokens = prompt_tokens
    sequence.cached_tokens = sequence.computed_tokens = cached_tokens
    if cached_tokens is not None:
        _report_cache_use(record, at, sequence, cached_tokens, external_tokens)
    if prompt_tokens is not None and (window := record.context.context_tokens):
        room = math.floor(window * CONTEXT_WARNING_SHARE) + 1 - prompt_tokens
        sequence.context_mark = max(room, 0)
        if room <= 0:
            _warn_of_context_limit(record, at, sequence)


def prefill_progress(record: Record, at: float, index: int, computed_tokens: int) -> None:
    if sequence := _admit_report(record, at, index, "prefill_progress"):
        sequence.computed_tokens = computed_tokens
        _note_progress(record, at, sequence)


def preempted(record: Record, at: float, index: int, kv_usage: float | None) -> None:
    if sequence := _admit_report(record, at, index, "preempted"):
        if not sequence.preempted:
            record.enter_phase(sequence, "preempted", at)
        sequence.preempted, sequence.resumed = True, False
        sequence.preemptions += 1
        if kv_usage is not None:
            sequence.preempted_at_kv_usage = kv_usage
        record.emit(kv_cache.CacheTrim(index, kv_usage), "engine", at)
        record.emit(RequestQueued("engine", None, True, index), "engine", at)


def resumed(record: Record, at: float, index: int) -> None:
    if (sequence := _admit_report(record, at, index, "resumed")) and sequence.preempted:
        sequence.resumed = True
        if sequence.stage is Stage.PREFILL:
            sequence.preempted = False
            record.enter_phase(sequence, "prefill", at)


def tokens(record: Record, at: float, index: int, count: int) -> None:
    sequence = record.sequences.get(index)
    if sequence is not None and sequence.stage is Stage.DECODE and not sequence.halted:
        if at < sequence.last_token_at:
            at = sequence.last_token_at
        gap = at - sequence.last_token_at
        if gap > sequence.longest_gap_s:
            sequence.longest_gap_s = gap
        record.context.observe_token_gap(gap, count)
        # A token that was already in flight can arrive after the preemption, so wait for both.
        if sequence.preempted and sequence.resumed:
            sequence.preempted = False
            record.enter_phase(sequence, "decode", at)
    elif sequence := _admit_report(record, at, index, "tokens"):
        _start_decoding(record, at, sequence)
    else:
        return
    sequence.last_token_at = at
    sequence.output_tokens += count
    record.engine_tokens += count
    _note_progress(record, at, sequence)
    if 0 < sequence.context_mark <= sequence.output_tokens:
        _warn_of_context_limit(record, at, sequence)


def finished(record: Record, at: float, index: int, reason: str | None) -> None:
    if not (sequence := _admit_report(record, at, index, "finished")):
        return
    if reason in ("abort", "error"):
        sequence.halted, sequence.ended_at = True, at
        record.enter_phase(sequence, None, at)
        if record.engine_failure is None:
            record.engine_failure = "engine_abort" if reason == "abort" else "engine_error"
        return
    finish_reason, condition = ENDINGS.get(reason, ("other", None)) if reason else (None, None)
    if sequence.stage is Stage.DECODE:
        window = record.context.context_tokens
        used = (sequence.prompt_tokens or 0) + sequence.output_tokens
        if finish_reason in ("stop", "tool_calls"):
            record.emit(generation.StopConditionReached(index, condition), "engine", at)
        elif finish_reason == "length" and window and used >= window:
            record.emit(kv_cache.ContextExhausted(index, used, window, "generation"), "engine", at)
    complete_sequence(record, at, sequence, finish_reason, "engine")


def media_started(record: Record, at: float, index: int, items: int) -> None:
    if (sequence := record.sequences.get(index)) and sequence.active:
        if not sequence.media_items:
            sequence.media_started_at = at
            record.emit(prefill.MediaPrefillStarted(index, items), "engine", at)
        sequence.media_items += items


def media_completed(record: Record, at: float, index: int, source: Source = "engine") -> None:
    if (sequence := record.sequences.get(index)) and (items := sequence.media_items):
        sequence.media_items = 0
        done = prefill.MediaPrefillCompleted(index, items, at - sequence.media_started_at)
        record.emit(done, source, at)


def note(record: Record, at: float, fact: Payload) -> None:
    """A fact that joins the timeline and changes no state."""
    record.emit(fact, "engine", at)


def violation(record: Record, at: float, index: int | None, what: Violation, report: str) -> None:
    record.emit(InvariantProtocolViolation(what, report, index), "tracker", at)


def complete_sequence(
    record: Record, at: float, sequence: Sequence, reason: FinishReason | None, source: Source
) -> None:
    stage, sequence.stage = sequence.stage, Stage.DONE
    sequence.finish_reason, sequence.ended_at = reason, at
    record.enter_phase(sequence, None, at)
    if stage is Stage.PREFILL:
        _complete_prefill(record, at, sequence, source)
    elif stage is Stage.DECODE:
        if not any(other.stage is Stage.DECODE for other in record.sequences.values()):
            record.drop_progress()
        completed = generation.GenerationCompleted(
            index=sequence.index,
            output_tokens=sequence.output_tokens,
            duration_s=at - sequence.first_token_at,
            longest_gap_s=sequence.longest_gap_s or None,
            finish_reason=reason,
            time_per_output_token_s=sequence.time_per_token_s,
        )
        record.emit(completed, source, at)


def end_tokenizing(record: Record, at: float) -> float | None:
    """Close the phase if it is open, and return how long it took."""
    phase, record.tokenizing = record.tokenizing, None
    if phase is None:
        return None
    phase.ended_at = at
    return at - phase.started_at


def _bind(record: Record) -> bool:
    """An engine that first speaks after the wire's first token is too late to be the source."""
    record.context.engine_seen = True
    record.engine_bound = not record.wire_generating
    return record.engine_bound


def _admit_report(record: Record, at: float, index: int, report: str) -> Sequence | None:
    """The sequence, if the table lets this report apply to it."""
    if not _bind(record):
        return None
    sequence = record.sequences.get(index)
    if sequence is None:
        if len(record.sequences) >= MAX_SEQUENCES:
            record.sequences_overflowed = True
            return None
        sequence = Sequence(index, prompt=index)
    if sequence.halted:
        return None
    if sequence.stage not in ALLOWED_IN[report]:
        late = sequence.stage is Stage.DONE
        violation(record, at, index, "after_finish" if late else "out_of_order", report)
        return None
    record.sequences[index] = sequence
    return sequence


def _start_executing(record: Record, sequence: Sequence, at: float) -> None:
    if record.executing:
        return
    record.executing = True
    waits = [sequence.spent["queue"]] if "queue" in sequence.spent else []
    if record.admission is not None and record.admission.ended_at is not None:
        waits.append(record.admission.ended_at - record.admission.started_at)
    record.emit(RequestExecutionStarted(sum(waits) if waits else None), "engine", at)


def _start_decoding(record: Record, at: float, sequence: Sequence) -> None:
    stage, sequence.stage = sequence.stage, Stage.DECODE
    sequence.first_token_at = at
    if stage is Stage.QUEUED and sequence.phase is not None:
        # Nothing said when prefill began, so this was not all queueing.
        sequence.phase.name = "wait"
    if not sequence.preempted:
        record.enter_phase(sequence, "decode", at)
    _start_executing(record, sequence, at)
    _complete_prefill(record, at, sequence, "engine")
    record.emit(generation.GenerationStarted(sequence.index), "engine", at)
    if record.first_token_at is None:
        record.first_token_at = record.progress_due = at
        first = generation.FirstTokenProduced(at - record.received_at, sequence.index)
        record.emit(first, "engine", at)


def _complete_prefill(record: Record, at: float, sequence: Sequence, source: Source) -> None:
    media_completed(record, at, sequence.index, source)
    if record.progress_sequence is sequence:
        record.drop_progress()
    sequence.computed_tokens = sequence.prompt_tokens
    duration = sequence.spent.get("prefill")
    done = prefill.PrefillCompleted(sequence.index, sequence.prompt_tokens, duration)
    record.emit(done, source, at)


def _note_progress(record: Record, at: float, sequence: Sequence) -> None:
    record.progress_updates += 1
    record.progress_sequence = sequence
    if at >= record.progress_due:
        record.publish_progress(at)


def _report_cache_use(
    record: Record, at: float, sequence: Sequence, cached: int, external: int | None
) -> None:
    index, prompt, block = sequence.index, sequence.prompt_tokens, record.context.block_size
    local = max(cached - (external or 0), 0)
    record.emit(cache_use.grade(cache_use.LOOKUP, index, prompt, local, block), "engine", at)
    # Further choices of one prompt reuse the first one's work, which says nothing of the cache.
    if not any(
        other is not sequence and other.prompt == sequence.prompt and other.prompt_tokens
        for other in record.sequences.values()
    ):
        record.emit(cache_use.grade(cache_use.RESTORE, index, prompt, cached, block), "engine", at)
    if cached:
        record.emit(kv_cache.PrefixRestored(index, cached, external), "engine", at)


def _warn_of_context_limit(record: Record, at: float, sequence: Sequence) -> None:
    sequence.context_mark = 0
    used = (sequence.prompt_tokens or 0) + sequence.output_tokens
    window = record.context.context_tokens
    record.emit(
        kv_cache.ContextCapacityApproachingLimit(sequence.index, used, window), "engine", at
    )
