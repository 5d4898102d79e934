"""Deciding a request's one outcome, from what is known of it."""

from inferpulse.events.codes import Reason, RejectReason
from inferpulse.requests.record import Record, RequestStage, Verdict

_REJECTIONS: dict[int, RejectReason] = {
    401: "unauthorized",
    403: "unauthorized",
    404: "not_found",
    429: "overloaded",
}


CLIENT_LEFT = Verdict("cancelled", "client_disconnected")
SERVER_CANCELLED = Verdict("cancelled", "server_cancelled")


def verdict_for_response(record: Record) -> Verdict:
    """The outcome of a response that reached its end marker, an error or its last byte."""
    status, response, engine = record.http.status_code or 0, record.response, record.engine
    refused = status >= 400 or response.error is not None
    if refused and engine.refusal is not None and record.stage is not RequestStage.EXECUTING:
        return Verdict("rejected", engine.refusal, "engine")
    if status >= 500:
        return verdict_for_failure(record, "exception" if record.error_type else "server_error")
    if status >= 400:
        too_long = response.context_exhausted
        reason = "context_length" if too_long else _REJECTIONS.get(status, "bad_request")
        return Verdict("rejected", reason)
    if status >= 300:
        return Verdict("rejected", "redirected")
    if engine.raised:
        return verdict_for_failure(record, "exception")
    if response.error is not None or engine.failure in ("engine_abort", "engine_error"):
        return verdict_for_failure(record, response.error)
    if engine.failure is not None and engine.active:
        return verdict_for_failure(record, None)
    reasons = (sequence.finish_reason for sequence in engine.sequences.values())
    return Verdict("completed", response.finish_reason or next(filter(None, reasons), None))


def verdict_for_background(record: Record) -> Verdict:
    """The outcome of work that has gone on without its HTTP exchange, and is now over."""
    engine = record.engine
    if engine.task_cancelled:
        return Verdict("cancelled", "work_cancelled", "engine")
    if engine.refusal is not None and record.stage is not RequestStage.EXECUTING:
        return Verdict("rejected", engine.refusal, "engine")
    verdict = verdict_for_response(record)
    never_ran = record.context.engine.facts.hooks is not None and not engine.sequences
    if verdict.outcome == "completed" and never_ran:
        return Verdict("failed", engine.failure or "engine_abort", "engine")
    return verdict


def verdict_for_exchange(record: Record, verdict: Verdict | None) -> Verdict:
    """With none given, the response has ended. A failure that the app has reported is also why a
    client gives up waiting."""
    if verdict is None:
        return verdict_for_response(record)
    gave_up = verdict.outcome in ("cancelled", "timed_out")
    if gave_up and record.engine.raised:
        return verdict_for_failure(record, "exception")._replace(status_code=verdict.status_code)
    return verdict


def verdict_for_failure(record: Record, seen_on_wire: Reason | None) -> Verdict:
    """The engine knows the cause better than the wire, which only sees the effect. But an abort
    is also how an engine refuses a bad request, and then the response says more."""
    failure = record.engine.failure
    was_refused = failure == "engine_abort" and record.response.fault == "caller"
    if failure is not None and not (was_refused and seen_on_wire is not None):
        return Verdict("failed", failure, "engine")
    return Verdict("failed", seen_on_wire)
