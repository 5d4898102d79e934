"""What the admin and metrics routes can ask of a node, and the answers of a single process."""

from collections.abc import Callable
from typing import Any, Protocol

from inferpulse.events.bus import Bus
from inferpulse.events.feed import Feed, FeedOptions
from inferpulse.export.metrics.collector import MetricsCollector
from inferpulse.export.metrics.series import Series
from inferpulse.export.state_view import StateView
from inferpulse.export.trace import FIRST_ENGINE_PROCESS, TraceEvent, step_events
from inferpulse.node.drain import Drain
from inferpulse.requests.search import Search, SearchResult, choose
from inferpulse.requests.store import RequestStore
from inferpulse.steps.attribution import Attribution
from inferpulse.steps.usage import UsageCounts, usage_counts
from inferpulse.storage.incidents import Incidents

Timeline = dict[str, Any]


class NodeApi(Protocol):
    async def state(self) -> dict[str, Any]: ...

    async def series(self) -> list[Series]: ...

    async def find(self, any_id: str) -> tuple[Timeline | None, int]:
        """The request, and the number of workers that could not be asked."""

    async def search(self, search: Search) -> SearchResult: ...

    async def usage(self) -> UsageCounts: ...

    async def step_trace(
        self, since: float, process: int = FIRST_ENGINE_PROCESS
    ) -> list[TraceEvent]:
        """The logged steps that ended after that Unix time."""

    async def incident(self, incident_id: str) -> dict[str, Any] | None: ...

    def feed(self, name: str, options: FeedOptions, wake: Callable[[], object]) -> Feed: ...

    async def drain(self, timeout: float | None) -> None: ...

    async def remaining_work(self) -> list[str]:
        """What a drain waits for, less the tracked requests."""

    async def resume(self) -> bool:
        """False if the server has been told to stop."""


class ProcessApi(NodeApi):
    def __init__(
        self,
        bus: Bus,
        view: StateView,
        metrics: MetricsCollector,
        requests: RequestStore,
        attribution: Attribution,
        incidents: Incidents,
        drain: Drain,
    ) -> None:
        self._bus = bus
        self._view = view
        self._metrics = metrics
        self._requests = requests
        self._attribution = attribution
        self._incidents = incidents
        self._drain = drain

    async def state(self) -> dict[str, Any]:
        await self._attribution.run(self._attribution.catch_up, False)
        return self._view.snapshot()

    async def series(self) -> list[Series]:
        await self._attribution.run(self._attribution.catch_up)
        return self._metrics.collect()

    async def find(self, any_id: str) -> tuple[Timeline | None, int]:
        if (record := self._requests.find(any_id)) is None:
            return None, 0
        return (await self._attribution.run(self._attribution.timelines, [record], True))[0], 0

    async def search(self, search: Search) -> SearchResult:
        chosen, matched = choose(self._requests.all(), search, self._bus.clock.monotonic())
        timelines = await self._attribution.run(self._attribution.timelines, chosen, False)
        return SearchResult(timelines, matched)

    async def usage(self) -> UsageCounts:
        await self._attribution.run(self._attribution.catch_up)
        return usage_counts(self._attribution.usage.rows())

    async def step_trace(
        self, since: float, process: int = FIRST_ENGINE_PROCESS
    ) -> list[TraceEvent]:
        steps = await self._attribution.run(self._attribution.recent_steps)
        return await self._attribution.run(
            step_events, steps, self._bus.unix_offset, since, process
        )

    async def incident(self, incident_id: str) -> dict[str, Any] | None:
        return self._incidents.listed.get(incident_id)

    def feed(self, name: str, options: FeedOptions, wake: Callable[[], object]) -> Feed:
        return Feed(self._bus, name, options, wake)

    async def drain(self, timeout: float | None) -> None:
        self._drain.begin(timeout)

    async def remaining_work(self) -> list[str]:
        return self._drain.remaining_work()

    async def resume(self) -> bool:
        return self._drain.resume()
