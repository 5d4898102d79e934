"""The parts that serving a tracked request calls on."""

from typing import NamedTuple

from inferpulse.admission.callers import Callers
from inferpulse.asgi.upload_budget import UploadBudget
from inferpulse.config import Config
from inferpulse.events.clock import Clock
from inferpulse.events.internal_errors import InternalErrors
from inferpulse.export.exporter import Tracing
from inferpulse.handles.server import HandleServer
from inferpulse.node.controller import Node
from inferpulse.node.failures import FailureReporter
from inferpulse.requests.store import RequestStore
from inferpulse.steps.loop_lag import LoopWatch
from inferpulse.wire.request_body import BodyFields


class RequestServices(NamedTuple):
    config: Config
    clock: Clock
    errors: InternalErrors
    requests: RequestStore
    failures: FailureReporter
    handles: HandleServer
    node: Node
    tracing: Tracing | None
    upload_budget: UploadBudget
    callers: Callers | None
    # There are tenants or targets, so each request's are worked out.
    has_policy: bool
    body_fields: BodyFields
    loop_watch: LoopWatch
