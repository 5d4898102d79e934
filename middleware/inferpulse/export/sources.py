"""What the exporters read, besides the bus."""

from collections.abc import Callable
from typing import NamedTuple

from inferpulse.export.request_metrics import RequestMetrics
from inferpulse.export.series import Series
from inferpulse.node.step_windows import StepWindows
from inferpulse.requests.store import RequestStore


class Sources(NamedTuple):
    requests: RequestStore
    request_metrics: RequestMetrics
    steps: StepWindows
    collect: Callable[[], list[Series]]
