"""Deciding a request's one outcome, from what is known of it."""

from inferpulse.schema.codes import Reason, RejectReason
from inferpulse.server.requests.state import RequestState, Verdict

_REJECTIONS: dict[int, RejectReason] = {
    401: "unauthorized",
    403: "unauthorized",
    404: "not_found",
    429: "overloaded",
}


CLIENT_LEFT = Verdict("cancelled", "client_disconnected")
SERVER_CANCELLED = Verdict("cancelled", "server_cancelled")


def verdict_for_response(state: RequestState) -> Verdict:
    """The outcome of a response that reached its end marker, an error or its last byte."""
    status, response = state.status_code or 0, state.response
    refused = status >= 400 or response.error is not None
    if refused and state.refusal is not None and not state.is_executing:
        return Verdict("rejected", state.refusal, "engine")
    if status >= 500:
        return verdict_for_failure(state, "exception" if state.error_type else "server_error")
    if status >= 400:
        too_long = response.context_exhausted
        reason = "context_length" if too_long else _REJECTIONS.get(status, "bad_request")
        return Verdict("rejected", reason)
    if status >= 300:
        return Verdict("rejected", "redirected")
    if state.raised:
        return verdict_for_failure(state, "exception")
    if response.error is not None or state.failure in ("engine_abort", "engine_error"):
        return verdict_for_failure(state, response.error)
    if state.failure is not None and state.open_sequences:
        return verdict_for_failure(state, None)
    return Verdict("completed", response.finish_reason or state.finish_reason)


def verdict_for_background(state: RequestState) -> Verdict:
    """The outcome of work that has gone on without its HTTP exchange, and is now over."""
    if state.task_cancelled:
        return Verdict("cancelled", "work_cancelled", "engine")
    if state.refusal is not None and not state.is_executing:
        return Verdict("rejected", state.refusal, "engine")
    verdict = verdict_for_response(state)
    never_ran = state.engine.facts.hooks is not None and not state.sequences
    if verdict.outcome == "completed" and never_ran:
        return Verdict("failed", state.failure or "engine_abort", "engine")
    return verdict


def verdict_for_cut(state: RequestState, verdict: Verdict) -> Verdict:
    """For an exchange that ended before its response did. A failure that the app has reported is
    also why a client gives up waiting."""
    gave_up = verdict.outcome in ("cancelled", "timed_out")
    if gave_up and state.raised:
        return verdict_for_failure(state, "exception")._replace(status_code=verdict.status_code)
    return verdict


def verdict_for_failure(state: RequestState, seen_on_wire: Reason | None) -> Verdict:
    """The engine knows the cause better than the wire, which only sees the effect. But an abort
    is also how an engine refuses a bad request, and then the response says more."""
    failure = state.failure
    was_refused = failure == "engine_abort" and state.response.fault == "caller"
    if failure is not None and not (was_refused and seen_on_wire is not None):
        return Verdict("failed", failure, "engine")
    return Verdict("failed", seen_on_wire)
