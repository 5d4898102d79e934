"""What the admin and metrics routes can ask of a node, and the answers of a single process."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from inferpulse.events.bus import Bus
from inferpulse.events.feed import Feed, FeedOptions
from inferpulse.export.metrics.collector import MetricsCollector
from inferpulse.export.metrics.series import Series
from inferpulse.export.state_view import StateView
from inferpulse.node.drain import Drain
from inferpulse.requests.search import Search, SearchResult, choose
from inferpulse.requests.store import RequestStore
from inferpulse.storage.incidents import Incidents

Timeline = dict[str, Any]


class NodeApi(Protocol):
    async def state(self) -> dict[str, Any]: ...

    async def series(self) -> list[Series]: ...

    async def find(self, any_id: str) -> tuple[Timeline | None, int]:
        """The request, and the number of workers that could not be asked."""

    async def search(self, search: Search) -> SearchResult: ...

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
        incidents: Incidents,
        drain: Drain,
    ) -> None:
        self._bus = bus
        self._view = view
        self._metrics = metrics
        self._requests = requests
        self._incidents = incidents
        self._drain = drain

    async def state(self) -> dict[str, Any]:
        return self._view.snapshot()

    async def series(self) -> list[Series]:
        return self._metrics.collect()

    async def find(self, any_id: str) -> tuple[Timeline | None, int]:
        record = self._requests.find(any_id)
        return None if record is None else self._requests.timeline(record), 0

    async def search(self, search: Search) -> SearchResult:
        chosen, matched = choose(self._requests.all(), search, self._bus.clock.monotonic())
        timelines = []
        for record in chosen:
            timelines.append(self._requests.timeline(record, with_events=False))
            if len(timelines) % 50 == 0:
                await asyncio.sleep(0)  # a long list must not hold up tokens
        return SearchResult(timelines, matched)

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
