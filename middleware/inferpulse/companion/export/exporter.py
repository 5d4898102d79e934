"""What an exporter is given, and what it provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple

from inferpulse.companion.analysis.requests.store import RequestStore
from inferpulse.companion.analysis.steps.attribution import Attribution
from inferpulse.companion.analysis.steps.windows import StepWindows
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.events.exporter_health import ExporterHealth
from inferpulse.companion.export.metrics.request import RequestMetrics
from inferpulse.config import Config
from inferpulse.schema.facts import SpanEnded
from inferpulse.schema.messages import ForApp
from inferpulse.schema.series import Series
from inferpulse.schema.telemetry import Destination, Signal

Fields = Mapping[str, object]


class Summary(NamedTuple):
    """The process in a few values."""

    # A change in any of these is worth a line.
    counts: Fields
    readings: Fields


class ExportSources(NamedTuple):
    config: Config
    bus: Bus
    health: ExporterHealth
    requests: RequestStore
    attribution: Attribution
    request_metrics: RequestMetrics
    steps: StepWindows
    destinations: dict[Signal, Destination]
    # To that worker's providers, or with `None` to any worker's.
    send_to_app: Callable[[str | None, ForApp], None]
    node_id: str
    # The server's.
    pid: int
    collect: Callable[[], list[Series]]
    summarize: Callable[[], Summary]
    # Facts come faster than the companion applies them.
    is_behind: Callable[[], bool]
    # False in a training job.
    serving: bool


class Exporter(ABC):
    """Sends telemetry out of the process, on threads of its own."""

    @abstractmethod
    def close(self) -> None:
        """Begin the last flush, without waiting for it."""

    @abstractmethod
    def join(self, timeout: float) -> None:
        """Wait for that flush, for at most `timeout`."""

    def report(self) -> None:  # noqa: B027 - optional
        """Called once a second, to publish events about itself. It must not block."""

    def add_span(self, span: SpanEnded) -> None:  # noqa: B027 - optional
        """One that was made in the server. It must not block."""

    def build_now(self) -> None:  # noqa: B027 - optional
        """Hand the app's providers what is waiting for them."""

    def add_samples(self, count: int) -> None:  # noqa: B027 - optional
        """A training job logged this many values. The caller holds no lock, and may be blocked."""
