"""Answers about requests and usage, from memory and from history together."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from inferpulse.companion.analysis.steps.usage import MAX_UNLISTED
from inferpulse.companion.api.recent import RecentRequests
from inferpulse.companion.api.saved import HistoryUnavailable, SavedRequests
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.query.reader import Reader
from inferpulse.companion.store.query.requests import Page
from inferpulse.companion.store.query.selection import Search, Selection
from inferpulse.companion.store.query.usage import Grouping, lost_facts_problem, read_usage
from inferpulse.schema.timeline import IN_FLIGHT, Timeline
from inferpulse.schema.usage import Usage, UsageByRun

T = TypeVar("T")


class Lookup(NamedTuple):
    timeline: Timeline | None
    silent_workers: int
    problems: list[str]


class RequestQueries:
    """Those that need history raise `HistoryUnavailable`. The others name it as a problem."""

    def __init__(
        self,
        recent: RecentRequests,
        saved: SavedRequests,
        node: NodeIdentity,
        silent_workers: int,
        lost_facts: int,
    ) -> None:
        """The latest facts of `silent_workers` are missing."""
        self._silent_workers = silent_workers
        self._lost_facts = lost_facts
        self.has_history = saved.history is not None
        self._recent = recent
        self._saved = saved
        self._node = node

    async def find(self, any_id: str) -> Lookup:
        timeline, silent_workers = await self._recent.find(any_id), self._silent_workers
        if timeline is not None:
            return Lookup(timeline, silent_workers, [])
        timeline, problems = await self._saved.find(any_id)
        if timeline is None and self.has_history:  # a flood may have pushed it out of memory
            problems = await self._saved.save()
            timeline, unread = await self._saved.find(any_id)
            problems += unread
        if timeline is not None and timeline.node_id == self._node.id:
            # It may have arrived during this lookup. Memory then has its events, and history not.
            timeline = await self._recent.find(timeline.id) or timeline
        return Lookup(timeline, silent_workers, problems)

    async def search(self, wanted: Search) -> Page:
        page, problems, history = None, [], self._saved.history
        if history is not None and wanted.outcomes != {IN_FLIGHT}:
            if wanted.has_range:
                problems = await self._save()
            elif history.is_only_holder() or history.output.is_failing:
                problems = await self._saved.save()
            try:
                page = await self._saved.run(
                    "lists",
                    lambda reader: self._recent.search_with(reader, wanted),
                    is_quick=not wanted.has_range,
                )
            except HistoryUnavailable as error:
                problems.append(str(error))
        page = page or await self._recent.search(wanted)
        page.silent_workers, page.problems = self._silent_workers, problems + page.problems
        return page

    async def usage(self, selection: Selection, grouping: Grouping) -> UsageByRun:
        def read(reader: Reader) -> UsageByRun:
            return read_usage(reader, selection, grouping)

        is_short = not self._recent.has_every_tenant
        if needs_history(selection, grouping) or (is_short and self.has_history):
            return await self.add_up(read)
        # Memory also has the GPU time of the requests in flight, and does not depend on the disk.
        usage, problems = UsageByRun([]), self._missing_facts()
        if self.has_history:
            is_troubled = bool(await self._saved.save())
            try:
                usage = await self._saved.run("sums", read, is_quick=is_troubled)
            except HistoryUnavailable as error:
                problems.append(str(error))
        if is_short:
            problems.append(f"history is off, so tenants after {MAX_UNLISTED:,} count as one")
        if selection.node in (None, self._node.name, self._node.id):
            own = next((run for run in usage.nodes if run.node_id == self._node.id), None)
            if own is None:
                usage.nodes.append(
                    own := Usage(node=self._node.name, node_id=self._node.id, tenants=[])
                )
            own.tenants = await self._recent.usage(selection.tenant, grouping.by)
        usage.problems = list(dict.fromkeys(problems + usage.problems))
        return usage

    async def add_up(self, query: Callable[[Reader], T]) -> T:
        """Of history alone, once all that has ended is in it."""
        problems = await self._save()

        def run(reader: Reader) -> T:
            reader.problems[:0] = problems
            return query(reader)

        return await self._saved.run("sums", run)

    async def _save(self) -> list[str]:
        return [*await self._saved.save(), *self._missing_facts()]

    def _missing_facts(self) -> list[str]:
        problems = []
        if self._silent_workers:
            problems.append("a worker did not answer, so its newest requests may be missing")
        if self._lost_facts:
            problems.append(lost_facts_problem(self._node.name))
        return problems


def needs_history(selection: Selection, grouping: Grouping) -> bool:
    """Memory has one total for each tenant."""
    return selection.has_range or not {"tenant", "node"}.issuperset(grouping.by)
