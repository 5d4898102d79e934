"""What an engine's report changes in the server. The companion makes far more of it."""

from typing import Any, Literal

from inferpulse.schema.engine import FINISH_REASONS, MAX_SEQUENCES, MAX_UNLISTED_SEQUENCES
from inferpulse.server.requests import lifetime
from inferpulse.server.requests.state import DECODING, DONE, PREFILLING, QUEUED, RequestState

# Reports that only bear on the outcome, so the companion is not told of them.
Mark = Literal["overloaded", "unavailable", "gave_up", "retried"]

_MAX_SEQUENCES = MAX_SEQUENCES + MAX_UNLISTED_SEQUENCES
# The stage to which each report takes its sequence. An engine may skip stages.
_STAGES = {"queued": QUEUED, "prefill_started": PREFILLING, "tokens": DECODING, "finished": DONE}
# These are about a sequence, and say that the engine is still at work.
_SIGNS_OF_WORK = frozenset((*_STAGES, "prefill_progress", "preempted", "resumed"))
_MAKE_REPORTER = _SIGNS_OF_WORK | {
    *("tokenization_started", "tokenization_completed", "tokenization_failed", "prompt_too_long")
}


def note(state: RequestState, at: float, name: str, values: tuple[Any, ...]) -> None:
    """`values` are those of the companion's transition of that name."""
    if state.reporter != "engine":
        if name not in _MAKE_REPORTER:
            return
        state.engine.reports_requests = True
        if state.reporter is not None:  # it comes after the wire's first token, too late
            return
        state.reporter = "engine"
    if state.answered_at is not None and name in _SIGNS_OF_WORK:
        lifetime.note_report(state, at)
    if (stage := _STAGES.get(name)) is not None:
        before = state.sequences.get(index := values[0])
        if before is None:
            if len(state.sequences) >= _MAX_SEQUENCES:
                return
            state.open_sequences += 1
        elif before > stage or (before == stage and stage != DECODING):
            return
        state.sequences[index] = stage
    match name:
        case "tokens":
            state.tokens += values[1]
            if state.first_output_at is None:
                state.first_output_at = at
        case "finished":
            state.open_sequences -= 1
            if (reason := values[1]) in ("abort", "error"):
                failure = "engine_abort" if reason == "abort" else "engine_error"
                state.failure = state.failure or failure  # type: ignore[assignment]
            elif reason and state.finish_reason is None:
                state.finish_reason = FINISH_REASONS.get(reason, ("other", None))[0]
        case "prefill_started" | "prompt_counted":
            index, size, cached, _, prompt = values
            if name == "prefill_started" and state.prefill_at is None:
                state.prefill_at = at
            if size is not None and index in state.sequences:
                state.prompts.setdefault(index if prompt is None else prompt, (size, cached))
            if index == 0:
                state.computed_tokens = cached
        case "prefill_progress":
            state.prefill_updates += 1
            if values[0] == 0:
                state.computed_tokens = values[1]
        case "tokenization_completed" if values[0] is not None:
            state.tokenized_tokens = (state.tokenized_tokens or 0) + values[0]
        case "prompt_too_long":
            state.refusal = state.refusal or "context_length"


def mark(state: RequestState, name: Mark) -> None:
    match name:
        case "overloaded" | "unavailable":
            state.refusal = name
        case "gave_up":  # the engine has dropped the request, and does not say whose fault that is
            state.failure = state.failure or "engine_abort"
        case "retried":  # the app has caught the error that it reported, and tries again
            state.raised, state.failure, state.error_type = False, None, None
