"""The routes' answers for a node of several workers."""

import heapq
import time
from collections.abc import Callable
from typing import Any

from inferpulse.events.feed import Feed, FeedOptions
from inferpulse.export.metrics import node as node_metrics
from inferpulse.export.metrics.series import Series, known
from inferpulse.export.node_api import NodeApi, Timeline
from inferpulse.requests.search import Found, Search
from inferpulse.runtime import Runtime
from inferpulse.workers import rpc
from inferpulse.workers.feed import NodeFeed
from inferpulse.workers.peer_server import Member
from inferpulse.workers.reports import Report, adds_up, series_from

# An engine that the workers share tells each of them these in full.
_ENGINE_COUNTS = ("evicted_blocks", "resets")


class MultiWorkerApi(NodeApi):
    def __init__(self, runtime: Runtime, member: Member) -> None:
        super().__init__(runtime)
        self._member = member
        self._reports = member.reports

    async def state(self) -> dict[str, Any]:
        await self._member.sync()
        state, table, now = self._runtime.snapshot(), self._member.table, time.monotonic()
        reports = self._reports.current()
        state["instance"] = self._member.node_id
        state["node"].update(
            uptime_s=now - table.used()[0].first_taken_at,
            failed_checks=sorted({name for report in reports for name in report.failed_checks}),
            warnings={key: text for report in reports for key, text in report.warnings.items()},
            fallbacks={key: text for report in reports for key, text in report.fallbacks.items()},
        )
        state["cache"].update(self._cache_counts())
        state["exporters"] = _exporters(reports)
        state["events"].update(
            self._reports.total("events"), subscribers=sum(r.subscribers for r in reports)
        )
        return state

    async def series(self) -> list[Series]:
        await self._member.sync()
        runtime = self._runtime
        totals, books = self._reports.total("series"), runtime.node.books()
        exact = [
            *node_metrics.count_requests(books),
            known(node_metrics.IN_FLIGHT, {(): books.in_flight}),
            known(node_metrics.EVICTIONS, {(): self._cache_counts().get("evicted_blocks")}),
            node_metrics.exporters_up(_exporters(self._reports.current())),
        ]
        by_metric = {one.metric: one for one in exact}
        return [
            by_metric.get(own.metric) or (series_from(totals, own) if adds_up(own) else own)
            for own in runtime.collect()
        ]

    async def find(self, any_id: str) -> tuple[Timeline | None, int]:
        own, _ = await super().find(any_id)
        if own is not None and own["id"] == any_id:
            return own, 0
        theirs, silent = await self._member.ask_others(rpc.Find(any_id), Timeline | None)
        found = [timeline for timeline in (own, *theirs) if timeline is not None]
        return max(found, key=lambda t: (t["id"] == any_id, t["received_at"]), default=None), silent

    async def search(self, search: Search) -> Found:
        theirs, silent = await self._member.ask_others(rpc.List(search), Found)
        parts: list[Found] = [await super().search(search), *theirs]
        timelines = heapq.nlargest(
            search.limit,
            (timeline for part in parts for timeline in part.requests),
            lambda t: (t["duration_s"] if search.slowest_first else 0, t["received_at"]),
        )
        return Found(timelines, sum(part.matched for part in parts), silent)

    async def incident(self, incident_id: str) -> dict[str, Any] | None:
        await self._member.sync()
        return await super().incident(incident_id)

    def feed(self, name: str, options: FeedOptions, wake: Callable[[], object]) -> Feed:
        return NodeFeed(self._runtime.bus, self._member, name, options, wake)

    async def drain(self, timeout: float | None) -> None:
        await super().drain(timeout)
        await self._pass_on_order()

    async def resume(self) -> bool:
        if resumed := await super().resume():
            await self._pass_on_order()
        return resumed

    async def _pass_on_order(self) -> None:
        self._member.upkeep.post_order()
        await self._member.sync()

    def _cache_counts(self) -> dict[str, int | None]:
        counts = self._reports.total("cache")
        if self._runtime.node.engine.shared:
            each = [report.counts["cache"] for report in self._reports.by_row.values()]
            for name in _ENGINE_COUNTS:
                counts[name] = max((c[name] for c in each if c[name] is not None), default=None)
        return counts


def _exporters(reports: list[Report]) -> dict[str, bool]:
    """One that fails in any worker is failing."""
    names = {name for report in reports for name in report.exporters}
    return {name: all(r.exporters.get(name, True) for r in reports) for name in sorted(names)}
