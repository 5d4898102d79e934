"""Our own answers to a request: refusals and cut-offs, in the route's dialect."""

import msgspec
from starlette.types import Send

from inferpulse.schema.admission import Refused, describe_rule
from inferpulse.schema.codes import Reason
from inferpulse.server.wire.dialect import Dialect, Problem

Headers = list[tuple[bytes, bytes]]

_EXPOSED = b"retry-after, x-should-retry, x-pulse-request-id, x-pulse-node"
PROBLEMS: dict[Reason | None, Problem] = {
    reason: Problem(status, reason, message)  # type: ignore[misc]
    for reason, status, message in (
        ("overloaded", 429, "The server is at capacity. Retry later."),
        ("kv_pressure", 429, "The server's KV cache is full. Retry later."),
        ("draining", 503, "The server is draining and takes no new requests."),
        ("unavailable", 503, "The server cannot serve requests now."),
        ("upload_timeout", 408, "The request's body did not arrive in time."),
        ("queue_timeout", 504, "The request waited too long for a slot."),
        ("first_token_timeout", 504, "The first token did not come in time."),
        ("request_timeout", 504, "The request did not finish in time."),
        # Unlike the other deadlines, this one says nothing of the request: it may be retried.
        ("drain_timeout", 503, "The server was drained before the request finished."),
    )
}


def problem_for(reason: Reason, refused: Refused | None) -> Problem:
    problem = PROBLEMS[reason]
    if refused is None:
        return problem
    return problem._replace(message=f"{problem.message} ({refused.rule}: {describe_rule(refused)})")


async def send_problem(
    send: Send,
    dialect: Dialect,
    problem: Problem,
    headers: Headers,
    *,
    retry_after_s: int,
    origin: bytes | None,
    can_close: bool,
    more_body: bool = False,
) -> None:
    body = msgspec.json.encode(dialect.error_body(problem))
    headers = [
        (b"content-type", b"application/json"),
        (b"content-length", b"%d" % len(body)),
        *headers,
    ]
    if problem.status in (429, 503):
        headers.append((b"retry-after", b"%d" % retry_after_s))
    elif problem.status == 504:
        headers.append((b"x-should-retry", b"false"))
    if can_close and problem.code in ("draining", "drain_timeout", "upload_timeout"):
        headers.append((b"connection", b"close"))
    if origin is not None and origin.isascii() and origin.decode().isprintable():
        # We answer outside the app's CORS layer, and a refusal holds nothing private.
        headers += [
            (b"access-control-allow-origin", origin),
            (b"access-control-allow-credentials", b"true"),
            (b"access-control-expose-headers", _EXPOSED),
            (b"vary", b"origin"),
        ]
    await send({"type": "http.response.start", "status": problem.status, "headers": headers})
    await send({"type": "http.response.body", "body": body, "more_body": more_body})
