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

from inferpulse.events.clock import call_on
from inferpulse.requests.record import Record, Verdict
from inferpulse.requests.sequence import Stage
from inferpulse.requests.verdict import (
    CLIENT_LEFT,
    SERVER_CANCELLED,
    verdict_for_background,
    verdict_for_exchange,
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


def close_exchange(record: Record, at: float, verdict: Verdict | None) -> None:
    """With no verdict, the response has ended and is judged by what it held. Later calls matter
    only to background work, which a deadline or the app's exception can still stop."""
    stops_work = verdict is not None and verdict not in _DISCONNECTS and not record.abandoned
    if record.answered_at is None:
        catch_up = record.engine.catch_up
        record.engine.awaits_reports = catch_up is not None and catch_up()
        record.answered_at = max(at, record.events.latest_at)
    elif not (stops_work and _runs_in_background(record)):
        return
    record.verdict = verdict = verdict_for_exchange(record, verdict)
    goes_on = verdict.outcome == "completed" or (verdict in _DISCONNECTS and record.in_background)
    record.abandoned = not goes_on
    for task in record.engine.tasks if verdict.outcome == "timed_out" else ():
        call_on(task.get_loop(), task.cancel)


def app_returned(record: Record) -> None:
    record.http.app_returned = True


def note_report(record: Record, at: float) -> None:
    """For a request whose exchange has been closed. An engine that goes on with it then works in
    the background."""
    record.engine.reported_at = at
    if not (record.abandoned or record.engine.awaits_reports):
        record.in_background = True


def note_task(record: Record) -> None:
    """A client that starts background work need not stay, even for the response."""
    record.in_background = True
    record.abandoned &= record.verdict not in _DISCONNECTS


def is_over(record: Record, now: float) -> bool:
    """For a request whose exchange has been closed."""
    return now - last_heard_at(record) >= _allowed_silence_s(record)


def last_heard_at(record: Record) -> float:
    return max(record.answered_at or 0.0, record.engine.reported_at)


def final_verdict(record: Record) -> Verdict:
    if record.abandoned and record.verdict is not None:
        return record.verdict
    if _runs_in_background(record):
        return verdict_for_background(record)
    return verdict_for_response(record)


def _allowed_silence_s(record: Record) -> float:
    engine = record.engine
    if engine.tasks:
        return math.inf
    if engine.awaits_reports:
        return ENDING_SILENCE_S
    if engine.failure in _ENGINE_GONE:
        return 0.0
    if record.abandoned or engine.task_cancelled or engine.raised:
        return _silence_while_stopping_s(record)
    if engine.task_ended:
        return 0.0
    if _runs_in_background(record):
        return BACKGROUND_SILENCE_S if engine.active or not record.http.app_returned else 0.0
    return _silence_before_work_s(record)


def _silence_while_stopping_s(record: Record) -> float:
    engine = record.engine
    # A handler that does not stream is not cancelled, and may not notice that its client has left.
    handler_goes_on = record.verdict == CLIENT_LEFT and not record.http.app_returned
    if record.verdict == SERVER_CANCELLED:
        return 0.0
    if record.context.engine.facts.hooks is not None:
        may_submit = handler_goes_on and not engine.sequences
        return ENDING_SILENCE_S if engine.active or may_submit else 0.0
    return UNSURE_SILENCE_S if engine.active and handler_goes_on else 0.0


def _silence_before_work_s(record: Record) -> float:
    """A response with no output in it may come before any work, as `{"job": 7}` does."""
    engine, response = record.engine, record.response
    if engine.tokens or response.chunks or response.finish_reason or response.input_tokens:
        return 0.0
    if any(sequence.stage is not Stage.QUEUED for sequence in engine.sequences.values()):
        return 0.0
    if not record.http.app_returned and (engine.expected or _is_receipt(record)):
        return math.inf
    return UNSURE_SILENCE_S if engine.expected and _is_receipt(record) else 0.0


def _runs_in_background(record: Record) -> bool:
    return record.in_background or (_is_receipt(record) and record.engine.active)


def _is_receipt(record: Record) -> bool:
    return record.http.status_code == 202 or record.response.is_receipt
