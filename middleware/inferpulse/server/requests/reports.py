"""What an engine's report changes in the server. The companion makes far more of it."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

from inferpulse.common.clock import Clock
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.schema.codes import FailReason
from inferpulse.schema.engine import FINISH_REASONS, MAX_SEQUENCES, MAX_UNLISTED_SEQUENCES
from inferpulse.schema.facts import Reported, Tokens
from inferpulse.server.link.link import Link
from inferpulse.server.requests import lifetime
from inferpulse.server.requests.state import DECODING, DONE, PREFILLING, QUEUED, RequestState

# Reports that only bear on the outcome, so the companion is not told of them.
Mark = Literal["overloaded", "unavailable", "gave_up", "retried"]

_MAX_SEQUENCES = MAX_SEQUENCES + MAX_UNLISTED_SEQUENCES
_FAILURES: dict[str, FailReason] = {"abort": "engine_abort", "error": "engine_error"}
# The stage to which each report takes its sequence. An engine may skip stages.
_STAGES = {"queued": QUEUED, "prefill_started": PREFILLING, "tokens": DECODING, "finished": DONE}
# These are about a sequence, and say that the engine is still at work.
_SIGNS_OF_WORK = frozenset((*_STAGES, "prefill_progress", "preempted", "resumed"))
_MAKE_REPORTER = _SIGNS_OF_WORK | {
    *("tokenization_started", "tokenization_completed", "tokenization_failed", "prompt_too_long")
}


class Reports:
    """Its methods are safe from any thread, and take no lock."""

    def __init__(
        self,
        link: Link,
        clock: Clock,
        errors: InternalErrors,
        end_if_over: Callable[[RequestState], None],
    ) -> None:
        self.finished_sequences = 0
        # When a step's tokens last came.
        self.tokens_at = 0.0
        self.on_first_token: list[Callable[[], None]] = []
        # It takes the KV cache's usage.
        self.on_preempted: list[Callable[[float | None], None]] = []
        self._link = link
        self._now = clock.monotonic
        self._errors = errors
        self._end_if_over = end_if_over

    def apply(
        self, state: RequestState, name: Any, values: tuple[Any, ...], at: float | None = None
    ) -> None:
        """`name` is a `ReportName`, and `values` are those of the companion's transition of that
        name. `at` dates it back."""
        if state.outcome is not None:
            return
        try:
            now = self._now()
            at = now if at is None else min(now, max(at, state.received_at))
            self._link.record(Reported(at, state.id, name, values))
            if name == "finished" and values[1] not in _FAILURES:
                self.finished_sequences += 1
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
                    state.handed_over_at = state.handed_over_at or at
                elif before > stage or (before == stage and stage != DECODING):
                    return
                state.sequences[index] = stage
            match name:
                case "tokens":
                    state.tokens += values[1]
                    if state.first_output_at is None:
                        state.first_output_at = at
                        for notify in self.on_first_token:
                            notify()
                case "finished":
                    state.open_sequences -= 1
                    if (reason := values[1]) in _FAILURES:
                        state.failure = state.failure or _FAILURES[reason]
                    elif reason and state.finish_reason is None:
                        state.finish_reason = FINISH_REASONS.get(reason, ("other", None))[0]
                case "prefill_started" | "prompt_counted":
                    index, size, cached, _, prompt = values
                    if name == "prefill_started" and state.prefill_at is None:
                        state.prefill_at = at
                    if size is not None and index in state.sequences:
                        key = index if prompt is None else prompt
                        state.prompts.setdefault(key, (size, cached))
                    if index == 0:
                        state.computed_tokens = cached
                case "prefill_progress":
                    state.prefill_updates += 1
                    if values[0] == 0:
                        state.computed_tokens = values[1]
                case "preempted" if state.open_sequences:
                    for tell in self.on_preempted:
                        tell(values[1])
                case "tokenization_completed" if values[0] is not None:
                    state.tokenized_tokens = (state.tokenized_tokens or 0) + values[0]
                case "prompt_too_long":
                    state.refusal = state.refusal or "context_length"
            if state.answered_at is not None:
                self._end_if_over(state)
        except Exception as error:
            self._errors.record("tracker", error)

    def add_tokens(
        self, counts: Iterable[tuple[RequestState, int, int]], at: float | None = None
    ) -> None:
        """(request, sequence, tokens) for a whole step, as one fact. `at` dates it back."""
        plain: list[tuple[str, int, int]] = []
        for state, index, count in counts:
            if state.sequences.get(index) == DECODING and state.answered_at is None:
                state.tokens += count
                plain.append((state.id, index, count))
            else:
                if plain and len(state.sequences) > 1:  # a request's own reports stay in order
                    self._link.record(Tokens(at or self._now(), plain))
                    plain = []
                self.apply(state, "tokens", (index, count), at)
        if plain:
            self.tokens_at = now = self._now()
            self._link.record(Tokens(at or now, plain))


def mark(state: RequestState, name: Mark) -> None:
    match name:
        case "overloaded" | "unavailable":
            state.refusal = name
        case "gave_up":  # the engine has dropped the request, and does not say whose fault that is
            state.failure = state.failure or "engine_abort"
        case "retried":  # the app has caught the error that it reported, and tries again
            state.raised, state.failure, state.error_type = False, None, None
