"""The parts that serving a tracked request calls on."""

from typing import TYPE_CHECKING, NamedTuple

from inferpulse.common.clock import Clock
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.config import Config
from inferpulse.server.admission.callers import Callers
from inferpulse.server.handles.server import HandleServer
from inferpulse.server.http.upload_budget import UploadBudget
from inferpulse.server.link.link import Link
from inferpulse.server.node.controller import Node
from inferpulse.server.node.failures import FailureReporter
from inferpulse.server.node.loop_watch import LoopWatch
from inferpulse.server.requests.open_requests import OpenRequests
from inferpulse.server.wire.request_body import BodyFields

if TYPE_CHECKING:
    from inferpulse.server.otel.tracing import Tracing


class RequestServices(NamedTuple):
    config: Config
    clock: Clock
    errors: InternalErrors
    requests: OpenRequests
    link: Link
    failures: FailureReporter
    handles: HandleServer
    node: Node
    node_id: str
    tracing: "Tracing | None"
    upload_budget: UploadBudget
    callers: Callers | None
    # There are tenants or targets, so each request's are worked out.
    has_policy: bool
    body_fields: BodyFields
    loop_watch: LoopWatch
