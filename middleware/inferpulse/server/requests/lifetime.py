"""When a request ends: once its HTTP exchange and its work are both over.

Its slot, a drain, its usage and its row in history all wait for that one ending. Usually the work
is over first. It outlasts the exchange in three ways:

- **Background.** The response only accepts the work, or the work runs in a task of its own. The
  outcome is then the work's, whatever became of the connection.
- **Abandoned.** The client has left or was cut off, and the engine has not yet stopped. The outcome
  is settled, but the tokens still count.
- **Late reports.** The work is done, but another process still holds some of its reports.
"""

import math

from inferpulse.common.clock import call_on
from inferpulse.server.requests.state import QUEUED, RequestState, Verdict
from inferpulse.server.requests.verdict import (
    CLIENT_LEFT,
    SERVER_CANCELLED,
    verdict_for_background,
    verdict_for_cut,
    verdict_for_response,
)

# An engine need not report every ending, so work that has been silent this long is taken to be
# over. First, for work that is known to run in the background.
BACKGROUND_SILENCE_S = 60.0
# For work whose ending will be reported. SGLang takes up to 4 s to see that a client has left.
ENDING_SILENCE_S = 5.0
# For work that may or may not go on.
UNSURE_SILENCE_S = 1.0

_DISCONNECTS = (CLIENT_LEFT, SERVER_CANCELLED)
_ENGINE_GONE = ("engine_dead", "out_of_memory")


def close_exchange(state: RequestState, at: float, verdict: Verdict | None) -> None:
    """With no verdict, the response has ended and is judged by what it held. Later calls matter
    only to background work, which a deadline or the app's exception can still stop."""
    stops_work = verdict is not None and verdict not in _DISCONNECTS and not state.abandoned
    if state.answered_at is None:
        catch_up = state.catch_up
        state.awaits_reports = catch_up is not None and catch_up()
    elif not (stops_work and _runs_in_background(state)):
        return
    verdict = verdict_for_response(state) if verdict is None else verdict_for_cut(state, verdict)
    state.verdict = verdict
    goes_on = verdict.outcome == "completed" or (verdict in _DISCONNECTS and state.in_background)
    state.abandoned = not goes_on
    if state.answered_at is None:
        if state.on_answer is not None:
            state.on_answer(verdict)
        state.heard_at = max(state.heard_at, at)
        state.answered_at = at  # last: a report from another thread takes no lock, and goes by this
    for task in state.tasks if verdict.outcome == "timed_out" else ():
        call_on(task.get_loop(), task.cancel)


def note_report(state: RequestState, at: float) -> None:
    """For a request whose exchange has been closed. An engine that goes on with it then works in
    the background."""
    state.heard_at = max(at, state.answered_at or at)
    if not (state.abandoned or state.awaits_reports):
        state.in_background = True


def note_task(state: RequestState) -> None:
    """A client that starts background work need not stay, even for the response."""
    state.in_background = True
    state.abandoned &= state.verdict not in _DISCONNECTS


def final_verdict(state: RequestState) -> Verdict:
    if state.abandoned and state.verdict is not None:
        # A front end in another process can fail a response before the death is known here.
        is_explained = state.verdict.outcome == "failed" and state.failure in _ENGINE_GONE
        return Verdict("failed", state.failure, "engine") if is_explained else state.verdict
    if _runs_in_background(state):
        return verdict_for_background(state)
    return verdict_for_response(state)


def allowed_silence_s(state: RequestState) -> float:
    """For a request whose exchange has been closed. It is over this long after `heard_at`."""
    if state.tasks:
        return math.inf
    if state.awaits_reports:
        return ENDING_SILENCE_S
    if state.failure in _ENGINE_GONE:
        return 0.0
    if state.abandoned or state.task_cancelled or state.raised:
        return _silence_while_stopping_s(state)
    if state.task_ended:
        return 0.0
    if _runs_in_background(state):
        return BACKGROUND_SILENCE_S if state.open_sequences or not state.app_returned else 0.0
    return _silence_before_work_s(state)


def _silence_while_stopping_s(state: RequestState) -> float:
    # A handler that does not stream is not cancelled, and may not notice that its client has left.
    handler_goes_on = state.verdict == CLIENT_LEFT and not state.app_returned
    if state.verdict == SERVER_CANCELLED:
        return 0.0
    if state.engine.facts.hooks is not None:
        may_submit = handler_goes_on and not state.sequences
        return ENDING_SILENCE_S if state.open_sequences or may_submit else 0.0
    return UNSURE_SILENCE_S if state.open_sequences and handler_goes_on else 0.0


def _silence_before_work_s(state: RequestState) -> float:
    """A response with no output in it may come before any work, as `{"job": 7}` does."""
    response = state.response
    if state.tokens or response.chunks or response.finish_reason or response.input_tokens:
        return 0.0
    if any(stage != QUEUED for stage in list(state.sequences.values())):
        return 0.0
    if not state.app_returned and (state.expects_reports or response.is_receipt):
        return math.inf
    return UNSURE_SILENCE_S if state.expects_reports and response.is_receipt else 0.0


def _runs_in_background(state: RequestState) -> bool:
    return state.in_background or (state.response.is_receipt and state.open_sequences > 0)
