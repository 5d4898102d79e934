"""What an exporter is given, and what it provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from inferpulse.config import Config
from inferpulse.events.bus import Bus
from inferpulse.events.exporter_health import ExporterHealth
from inferpulse.export.metrics.request import RequestMetrics
from inferpulse.export.metrics.series import Series
from inferpulse.requests.store import RequestStore
from inferpulse.steps.attribution import Attribution
from inferpulse.steps.windows import StepWindows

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
    collect: Callable[[], list[Series]]
    summarize: Callable[[], Summary]
    # False in a training job.
    serving: bool


class Tracing(Protocol):
    """For those who make spans of their own: the middleware and training jobs."""

    provider: Any
    tracer: Any
    # False if the provider is the app's.
    is_ours: bool

    def find_parent(self, headers: Iterable[tuple[bytes, bytes]]) -> object: ...


class Exporter(ABC):
    """Sends telemetry out of the process, on threads of its own."""

    tracing: Tracing | None = None

    @abstractmethod
    def close(self) -> None:
        """Begin the last flush, without waiting for it."""

    @abstractmethod
    def join(self, timeout: float) -> None:
        """Wait for that flush, for at most `timeout`."""

    def report(self) -> None:  # noqa: B027 - optional
        """Called once a second, to publish events about itself. It must not block."""

    def add_samples(self, count: int) -> None:  # noqa: B027 - optional
        """A training job logged this many values. The caller holds no lock, and may be blocked."""
