"""Answers about the requests and steps that are in memory."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from inferpulse.companion.analysis.requests.search import Listed, Search, SearchResult, choose
from inferpulse.companion.analysis.steps.usage import UsageCounts, usage_counts
from inferpulse.companion.api.trace import TraceEvent, step_events

if TYPE_CHECKING:
    from inferpulse.companion.companion import Companion

Timeline = dict[str, Any]

SAVE_TIMEOUT_S = 2.0
_TIMELINES_AT_ONCE = 32


class RecentRequests:
    def __init__(self, companion: "Companion") -> None:
        self._bus = companion.bus
        self._requests = companion.requests
        self._attribution = companion.attribution
        self._history = companion.history
        # For long answers, which must not hold up the state or a scrape.
        self._executor = ThreadPoolExecutor(1, "inferpulse-lists")

    def our_id(self, any_id: str) -> str:
        return any_id if (record := self._requests.find(any_id)) is None else record.id

    async def find(self, any_id: str) -> Timeline | None:
        if (record := self._requests.find(any_id)) is None:
            return None
        return (await self._attribution.run(self._attribution.timelines, [record], True))[0]

    async def search(self, search: Search) -> SearchResult:
        return await asyncio.wrap_future(self._executor.submit(self._search, search))

    async def save_history(self) -> list[str]:
        """Writes the requests that have ended. Returns the reasons why some may be missing."""
        if self._history is None:
            return []
        try:
            await asyncio.wait_for(asyncio.wrap_future(self._history.save_now()), SAVE_TIMEOUT_S)
        except TimeoutError:
            return ["history is slow to write, so the newest requests may be missing"]
        is_failing = self._history.output.is_failing
        return ["history cannot be written, so the newest requests are missing"] * is_failing

    async def usage(self) -> UsageCounts:
        await self._attribution.run(self._attribution.catch_up)
        return usage_counts(self._attribution.usage.rows())

    async def step_trace(self, since: float) -> list[TraceEvent]:
        """The logged steps that ended after that Unix time."""
        steps = await self._attribution.run(self._attribution.recent_steps)
        events = step_events(steps, self._bus.unix_offset, since)
        return await asyncio.wrap_future(self._executor.submit(lambda: list(events)))

    def _search(self, search: Search) -> SearchResult:
        chosen, matched = choose(self._requests.all(), search, self._bus.clock.monotonic())
        listed = list[Listed]()
        for start in range(0, len(chosen), _TIMELINES_AT_ONCE):
            some = chosen[start : start + _TIMELINES_AT_ONCE]
            listed += map(Listed.of, self._attribution.timelines(some, with_events=False))
        return SearchResult(listed, len(matched), in_memory=matched)
