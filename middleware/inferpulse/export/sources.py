"""What the exporters read, besides the bus."""

from collections.abc import Callable
from typing import NamedTuple

from inferpulse.export.metrics.request import RequestMetrics
from inferpulse.export.metrics.series import Series
from inferpulse.requests.store import RequestStore
from inferpulse.steps.windows import StepWindows


class Sources(NamedTuple):
    requests: RequestStore
    request_metrics: RequestMetrics
    steps: StepWindows
    collect: Callable[[], list[Series]]
