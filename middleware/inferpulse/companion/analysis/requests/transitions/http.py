"""What the middleware reports: admission, the request's body and the response."""

from inferpulse.companion.analysis.requests.record import Record, RequestStage
from inferpulse.companion.analysis.requests.transitions.publishing import emit, publish_progress
from inferpulse.companion.analysis.requests.transitions.table import advance_request
from inferpulse.schema.admission import Refused, Rule
from inferpulse.schema.facts import BodyRead
from inferpulse.schema.kinds import generation, prefill
from inferpulse.schema.kinds.request import (
    RequestAdmitted,
    RequestExecutionStarted,
    RequestQueued,
    RequestReceived,
)
from inferpulse.schema.response import SeenResponse
from inferpulse.schema.tenants import Targets

# How long an engine has to report on a request before the wire says that execution began.
ENGINE_REPORT_WAIT_S = 0.25


def received(record: Record, at: float, tenant: str | None, session: str | None) -> None:
    record.tenant, record.session = tenant, session
    event = RequestReceived(record.path, record.operation, record.client_id, tenant)
    emit(record, event, "engine" if record.path is None else "wire", at)


def policy_known(
    record: Record, at: float, tenant: str | None, priority: str | None, targets: Targets
) -> None:
    record.tenant, record.priority, record.targets = tenant, priority, targets


def predicted(record: Record, at: float, ttft_s: float) -> None:
    record.predicted_ttft_s = ttft_s


def body_read(record: Record, at: float, body: BodyRead) -> None:
    record.http.requested_model, record.http.outline = body.model, body.outline
    record.session = body.session
    record.http.max_tokens, record.http.body_bytes = body.max_tokens, body.size
    if record.http.status_code is None:
        record.http.stream = body.stream


def queued(record: Record, at: float, ahead: int) -> None:
    if advance_request(record, "queued"):
        record.http.ahead = ahead
        emit(record, RequestQueued("admission", ahead), "node", at)


def held(record: Record, at: float, rule: Rule) -> None:
    if not isinstance(record.http.rule, Refused):
        record.http.rule = rule


def admitted(record: Record, at: float) -> None:
    if advance_request(record, "admitted"):
        record.http.admitted_at = at
        emit(record, RequestAdmitted(admission_wait(record, at) or 0.0), "node", at)


def response_started(record: Record, at: float, status_code: int, streams: bool) -> None:
    record.http.status_code = status_code
    if status_code < 300:
        record.http.stream = streams
        if not _engine_expected(record):
            start_executing(record)


def response_advanced(
    record: Record, at: float, response: SeenResponse, is_only_source: bool
) -> None:
    record.response, first_at = response, response.first_chunk_at
    if not is_only_source or record.reporter == "engine" or first_at is None:
        return
    if record.reporter is None:
        if record.stage is not RequestStage.EXECUTING:
            start_executing(record)
        record.reporter, record.first_token_at = "wire", first_at
        emit(record, prefill.PrefillCompleted(None, record.response.input_tokens), "wire", first_at)
        emit(record, generation.GenerationStarted(), "wire", first_at)
        emit(record, generation.FirstTokenProduced(first_at - record.received_at), "wire", first_at)
    if at >= record.progress.due:
        publish_progress(record, at)


def time_passed(record: Record, now: float) -> None:
    admitted_at = record.http.admitted_at
    if record.stage is not RequestStage.EXECUTING and not _engine_expected(record):
        if admitted_at is not None and now - admitted_at >= ENGINE_REPORT_WAIT_S:
            start_executing(record)
    elif now >= record.progress.due:
        publish_progress(record, now)


def start_executing(record: Record) -> None:
    """With no engine to say otherwise, execution began when the app was handed the request."""
    at = record.http.admitted_at
    if record.reporter is None and at is not None and advance_request(record, "execution_started"):
        emit(record, RequestExecutionStarted(admission_wait(record, at)), "wire", at)


def admission_wait(record: Record, now: float) -> float | None:
    return None if record.http.ahead is None else record.phases.time_in("admission", None, now)


def _engine_expected(record: Record) -> bool:
    return record.engine.expected or record.context.engine.reports_requests
