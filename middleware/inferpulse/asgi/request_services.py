"""The parts that serving a tracked request calls on."""

from typing import NamedTuple

from inferpulse.asgi.upload_budget import UploadBudget
from inferpulse.config import Config
from inferpulse.events.clock import Clock
from inferpulse.events.internal_errors import InternalErrors
from inferpulse.export.exporter import Tracing
from inferpulse.node.controller import Node
from inferpulse.node.failures import FailureReporter
from inferpulse.requests.store import RequestStore


class RequestServices(NamedTuple):
    config: Config
    clock: Clock
    errors: InternalErrors
    requests: RequestStore
    failures: FailureReporter
    node: Node
    tracing: Tracing | None
    upload_budget: UploadBudget
