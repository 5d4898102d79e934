"""The routes' answers for a node of several workers."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from msgspec import Raw

from inferpulse.events.bus import Bus
from inferpulse.events.feed import Feed, FeedOptions
from inferpulse.export.metrics import node as node_metrics
from inferpulse.export.metrics.series import Series, known
from inferpulse.export.node_api import NodeApi, Timeline
from inferpulse.export.trace import FIRST_ENGINE_PROCESS
from inferpulse.node.controller import Node
from inferpulse.requests.search import Search, SearchResult, merge
from inferpulse.steps.attainment import describe_attainment
from inferpulse.steps.usage import UsageCounts
from inferpulse.storage.history.output import describe_history
from inferpulse.workers import rpc
from inferpulse.workers.counts import add_all, is_additive, series_from
from inferpulse.workers.feed import MultiWorkerFeed
from inferpulse.workers.membership import Membership
from inferpulse.workers.peer_server import PeerServer
from inferpulse.workers.reports import Reports, WorkerReport
from inferpulse.workers.sync import PeerSync

# An engine that the workers share tells each of them these in full.
_ENGINE_COUNTS = ("evicted_blocks", "resets")


class MultiWorkerApi(NodeApi):
    def __init__(
        self,
        bus: Bus,
        own: NodeApi,
        node: Node,
        membership: Membership,
        server: PeerServer,
        sync: PeerSync,
        reports: Reports,
    ) -> None:
        self._bus = bus
        self._own = own
        self._node = node
        self._membership = membership
        self._server = server
        self._sync = sync
        self._reports = reports

    async def state(self) -> dict[str, Any]:
        await self._server.sync()
        state, table, now = await self._own.state(), self._membership.table, time.monotonic()
        reports = self._reports.current()
        state["instance"] = self._membership.node_id
        state["node"].update(
            uptime_s=now - table.used()[0].first_taken_at,
            failed_checks=sorted({name for report in reports for name in report.failed_checks}),
            warnings={key: text for report in reports for key, text in report.warnings.items()},
            fallbacks={key: text for report in reports for key, text in report.fallbacks.items()},
        )
        attainment = add_all(report.attainment for report in reports)
        state["targets"] = describe_attainment(attainment, state["node"]["uptime_s"])
        state["cache"].update(self._cache_counts())
        state["exporters"] = _exporters(reports)
        state["history"] = describe_history(state["history"]["enabled"], state["exporters"])
        state["events"].update(
            self._reports.total("events"), subscribers=sum(r.subscribers for r in reports)
        )
        return state

    async def series(self) -> list[Series]:
        await self._server.sync(with_usage=True)
        reports = self._reports.current()
        exemplars = sorted((one for r in reports for one in r.exemplars), key=lambda one: one[2])
        totals, requests = self._reports.total("series"), self._node.totals()
        exact = [
            *node_metrics.count_requests(requests),
            known(node_metrics.IN_FLIGHT, {(): requests.in_flight}),
            known(node_metrics.EVICTIONS, {(): self._cache_counts().get("evicted_blocks")}),
            node_metrics.exporters_up(_exporters(reports)),
        ]
        by_metric = {one.metric: one for one in exact}
        return [
            by_metric.get(own.metric)
            or (series_from(totals, own, exemplars) if is_additive(own) else own)
            for own in await self._own.series()
        ]

    async def find(self, any_id: str) -> tuple[Timeline | None, int]:
        own, _ = await self._own.find(any_id)
        if own is not None and own["id"] == any_id:
            return own, 0
        theirs, silent = await self._membership.query_peers(rpc.Find(any_id), Timeline | None)
        found = [timeline for timeline in (own, *theirs) if timeline is not None]
        return max(found, key=lambda t: (t["id"] == any_id, t["received_at"]), default=None), silent

    async def search(self, search: Search) -> SearchResult:
        asking = self._membership.query_peers(rpc.List(search), SearchResult)
        own, (theirs, silent) = await asyncio.gather(self._own.search(search), asking)
        return merge(search, [own, *theirs], silent)

    async def save_history(self) -> list[str]:
        asking = self._membership.query_peers(rpc.SaveHistory(), list[str])
        problems, (theirs, silent) = await asyncio.gather(self._own.save_history(), asking)
        if silent:
            problems.append("a worker did not answer, so its newest requests may be missing")
        return list(dict.fromkeys([*problems, *(one for part in theirs for one in part)]))

    async def usage(self) -> UsageCounts:
        await self._server.sync(with_usage=True)
        return self._reports.total("usage")

    async def step_trace(self, since: float, process: int = FIRST_ENGINE_PROCESS) -> list[Raw]:
        events = await self._own.step_trace(since, process)
        if self._node.engine.shared:
            return events
        theirs, _ = await self._membership.query_peers(rpc.StepTrace(since), list[Raw])
        return events + [event for part in theirs for event in part]

    async def incident(self, incident_id: str) -> dict[str, Any] | None:
        await self._server.sync()
        return await self._own.incident(incident_id)

    def feed(self, name: str, options: FeedOptions, wake: Callable[[], object]) -> Feed:
        return MultiWorkerFeed(self._bus, self._membership, self._server, name, options, wake)

    async def drain(self, timeout: float | None) -> None:
        await self._own.drain(timeout)
        await self._share_drain()

    async def remaining_work(self) -> list[str]:
        theirs, _ = await self._membership.query_peers(rpc.RemainingWork(), list[str])
        return [*await self._own.remaining_work(), *(name for names in theirs for name in names)]

    async def resume(self) -> bool:
        if resumed := await self._own.resume():
            await self._share_drain()
        return resumed

    async def _share_drain(self) -> None:
        self._sync.publish_drain()
        await self._server.sync()

    def _cache_counts(self) -> dict[str, int | None]:
        counts = self._reports.total("cache")
        if self._node.engine.shared:
            each = [report.counts["cache"] for report in self._reports.by_row.values()]
            for name in _ENGINE_COUNTS:
                counts[name] = max((c[name] for c in each if c[name] is not None), default=None)
        return counts


def _exporters(reports: list[WorkerReport]) -> dict[str, bool]:
    """One that fails in any worker is failing."""
    names = {name for report in reports for name in report.exporters}
    return {name: all(r.exporters.get(name, True) for r in reports) for name in sorted(names)}
