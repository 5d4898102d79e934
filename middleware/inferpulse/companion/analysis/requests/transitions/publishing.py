"""Publishing a request's events. Each also joins its timeline, and moves its phases on."""

from typing import Any

from inferpulse.companion.analysis.requests.event_log import MAX_EVENTS
from inferpulse.companion.analysis.requests.phases import RULES
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.requests.sequence import Stage
from inferpulse.schema.codes import Source
from inferpulse.schema.kinds.generation import GenerationProgress
from inferpulse.schema.kinds.prefill import PrefillProgress
from inferpulse.schema.payload import Kind, Payload, check_declared


def emit(record: Record, payload: Payload, source: Source, at: float) -> None:
    """It repeats `emit_data` and does not call it: each request comes here about ten times."""
    kind, bus, log = payload.kind, record.context.bus, record.events
    if bus.errors.strict:
        check_declared(payload, source)
    if kind.name in RULES:
        RULES[kind.name](record.phases, source, payload, at)
    if at > log.latest_at:
        log.latest_at = at
    event = bus.publish_locked(kind, payload, source, record.id, record.unix_offset + log.latest_at)
    if event is not None and kind.delivery != "progress" and len(log.kept) < MAX_EVENTS:
        log.kept.append(event)
    elif event is not None:
        log.add(event)


def emit_data(record: Record, at: float, kind: Kind, data: dict[str, Any], source: Source) -> None:
    """An event that changes no state."""
    log = record.events
    # A report may be dated back, but a request's events stay in the order of their times.
    log.latest_at = max(at, log.latest_at)
    time = record.unix_offset + log.latest_at
    if (
        event := record.context.bus.publish_locked(kind, data, source, record.id, time)
    ) is not None:
        log.add(event)


def publish_progress(record: Record, at: float) -> None:
    """Publish the newest value, if it has not been published."""
    if not (pending := _take_pending_progress(record)):
        return
    record.context.count_coalesced(pending - 1)
    record.progress.due = at + record.context.progress_interval
    sequence = record.progress.sequence
    if record.reporter != "engine":
        emit(record, GenerationProgress(None, record.response.chunks), "wire", at)
    elif sequence is not None and sequence.stage is Stage.PREFILL:
        position = sequence.index, sequence.prompt_tokens, sequence.computed_tokens
        emit(record, PrefillProgress(*position), "engine", at)
    else:
        emit(record, GenerationProgress(record.engine.tokens), "engine", at)


def drop_progress(record: Record) -> None:
    """The phase has ended, and its last event holds the final value."""
    record.context.count_coalesced(_take_pending_progress(record))


def _take_pending_progress(record: Record) -> int:
    progress = record.progress
    updates = record.response.chunks if record.reporter == "wire" else progress.engine_updates
    pending, progress.published = updates - progress.published, updates
    return max(pending, 0)
