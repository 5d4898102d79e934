"""What our routes ask of the node. As it stands, that is this one process."""

import asyncio
from collections.abc import Callable
from typing import Any

from inferpulse.events.feed import Feed, FeedOptions
from inferpulse.export.metrics.series import Series
from inferpulse.requests.search import Found, Search, choose
from inferpulse.requests.timeline import timeline_of
from inferpulse.runtime import Runtime

Timeline = dict[str, Any]


class NodeApi:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def state(self) -> dict[str, Any]:
        return self._runtime.snapshot()

    async def series(self) -> list[Series]:
        return self._runtime.collect()

    async def find(self, any_id: str) -> tuple[Timeline | None, int]:
        """The request, and the number of workers that could not be asked."""
        record = self._runtime.requests.find(any_id)
        return None if record is None else timeline_of(record, self._runtime.bus), 0

    async def search(self, search: Search) -> Found:
        runtime = self._runtime
        chosen, matched = choose(runtime.requests.all(), search, runtime.clock.monotonic())
        timelines = []
        for record in chosen:
            timelines.append(timeline_of(record, runtime.bus, with_events=False))
            if len(timelines) % 50 == 0:
                await asyncio.sleep(0)  # a long list must not hold up tokens
        return Found(timelines, matched)

    async def incident(self, incident_id: str) -> dict[str, Any] | None:
        return self._runtime.incidents.listed.get(incident_id)

    def feed(self, name: str, options: FeedOptions, wake: Callable[[], object]) -> Feed:
        return Feed(self._runtime.bus, name, options, wake)

    async def drain(self, timeout: float | None) -> None:
        self._runtime.node.drain.begin(timeout)

    async def resume(self) -> bool:
        return self._runtime.node.drain.resume()
