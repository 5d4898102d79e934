"""A request's arrival, admission and outcome."""

from typing import Literal

from inferpulse.schema.codes import (
    CancelReason,
    FailReason,
    FinishReason,
    Operation,
    RejectReason,
    TimeoutReason,
    Unparsed,
)
from inferpulse.schema.payload import Payload, kind

Fault = Literal["caller", "overload", "node", "unknown"]


@kind("state", "wire", "engine")
class RequestReceived(Payload):
    """An inference route was called. `client_id` is the caller's `X-Request-Id`. A `tenant` that
    is read from the body is not known yet."""

    path: str | None = None
    operation: Operation | None = None
    client_id: str | None = None
    tenant: str | None = None


@kind("state", "node", "engine")
class RequestQueued(Payload):
    """The request waits in the admission queue or the engine's, or is back there after
    preemption. `ahead` counts the unfinished requests before it, waiting or running."""

    queue: Literal["admission", "engine"] | None = None
    ahead: int | None = None
    preempted: bool = False
    index: int | None = None


@kind("state", "engine")
class RequestResumed(Payload):
    """A preempted sequence goes on: its prefill is scheduled again, or it has produced a token
    since it was scheduled again."""

    index: int | None = None


@kind("state", "node")
class RequestAdmitted(Payload):
    """The request passed admission."""

    waited_s: float | None = None


@kind("state", "engine", "wire")
class RequestExecutionStarted(Payload):
    """The engine first gave the request a slot; without hooks, the app was handed it.
    `queue_s` is the time spent in the queues that can be seen."""

    queue_s: float | None = None


class RequestEnded(Payload):
    operation: Operation | None = None
    model: str | None = None
    status_code: int | None = None
    duration_s: float | None = None
    ttft_s: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    unparsed: Unparsed | None = None
    tenant: str | None = None
    met_targets: bool | None = None


@kind("terminal", "wire", "node", "engine")
class RequestRejected(RequestEnded):
    """The request was refused with no work done: a 3xx or 4xx, overload, or a drain."""

    reason: RejectReason | None = None


@kind("terminal", "wire", "engine")
class RequestCompleted(RequestEnded):
    """The whole answer was sent and held no error. `reason` is why generation ended."""

    reason: FinishReason | None = None
    time_per_output_token_s: float | None = None


@kind("terminal", "wire", "engine")
class RequestCancelled(RequestEnded):
    """The client left, or the handler or its background work was cancelled, before the answer was
    whole."""

    reason: CancelReason | None = None


@kind("terminal", "node")
class RequestTimedOut(RequestEnded):
    """An upload, queue, first-token, request or drain deadline passed."""

    reason: TimeoutReason | None = None


@kind("terminal", "wire", "engine")
class RequestFailed(RequestEnded):
    """A 5xx, an exception, an error or engine abort inside a 200, or an answer that is not whole.
    `error_code` is the HTTP status that an error inside a 200 gave for itself. `fault` says whose
    the failure is; only the node's own count towards `failure_streak`."""

    reason: FailReason | None = None
    error_type: str | None = None
    error_code: int | None = None
    fault: Fault | None = None
