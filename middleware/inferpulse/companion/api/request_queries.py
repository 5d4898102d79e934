"""Answers about requests and usage, from memory and from history together."""

from collections.abc import Callable
from typing import Any, NamedTuple

from inferpulse.companion.analysis.requests.search import Search, SearchResult, Selection, merge
from inferpulse.companion.api.recent import RecentRequests, Timeline
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.history import lookups
from inferpulse.companion.store.history.queries import HistoryUnavailable, Queries
from inferpulse.companion.store.history.reader import Reader
from inferpulse.companion.store.history.usage import Usage, read_usage


class Lookup(NamedTuple):
    timeline: Timeline | None
    silent_workers: int
    problems: list[str]


class RequestQueries:
    """Those that need history raise `HistoryUnavailable`. The others name it as a problem."""

    def __init__(
        self,
        recent: RecentRequests,
        history: Queries,
        node: NodeIdentity,
        silent_workers: int,
        lost_facts: int,
    ) -> None:
        """The latest facts of `silent_workers` are missing."""
        self._silent_workers = silent_workers
        self._lost_facts = lost_facts
        self.has_history = history.enabled
        self._recent = recent
        self._history = history
        self._node = node

    async def find(self, any_id: str) -> Lookup:
        timeline, silent_workers = await self._recent.find(any_id), self._silent_workers
        if timeline is not None:
            return Lookup(timeline, silent_workers, [])
        timeline, problems = await self._history.find(any_id)
        if timeline is None and self.has_history:  # a flood may have pushed it out of memory
            problems = await self._recent.save_history()
            timeline, unread = await self._history.find(any_id)
            problems += unread
        # A request in an incident of the first release has no node id.
        if timeline is not None and timeline.get("node_id") == self._node.id:
            # It may have arrived during this lookup. Memory then has its events, and history not.
            timeline = await self._recent.find(timeline["id"]) or timeline
        return Lookup(timeline, silent_workers, problems)

    async def search(self, search: Search) -> SearchResult:
        if not self.has_history or search.outcomes == {"in_flight"}:
            return merge(search, [await self._recent.search(search)], self._silent_workers)
        problems = await self._save_history() if search.has_range else []
        recent = await self._recent.search(search)
        recent.problems += problems
        try:
            is_quick = not search.has_range
            saved = await self._history.run(lookups.search, search, recent, is_quick=is_quick)
        except HistoryUnavailable as error:
            saved = SearchResult([], 0, problems=[str(error)])
        return merge(search, [recent, saved], self._silent_workers)

    async def usage(self, selection: Selection) -> Usage:
        if selection.has_range:
            problems = await self._save_history()
            usage = await self._history.run(read_usage, selection)
            usage.problems += problems
            return usage
        usage, own = Usage(), (self._node.name, self._node.id)
        try:
            if self.has_history:
                usage = await self._history.run(read_usage, selection, is_quick=True)
        except HistoryUnavailable as error:
            usage.problems.append(str(error))
        # Memory also has the requests in flight, and the work that no request of ours owns.
        if selection.node is None or selection.node in own:
            usage.by_node[own] = await self._recent.usage()
        usage.problems += self._missing_facts()
        return usage

    async def describe_range(
        self, describe: Callable[[Reader, Selection], dict[str, Any]], selection: Selection
    ) -> dict[str, Any]:
        problems = await self._save_history()
        answer = await self._history.run(describe, selection)
        return answer | {"problems": problems + answer.get("problems", [])} if problems else answer

    async def _save_history(self) -> list[str]:
        return [*await self._recent.save_history(), *self._missing_facts()]

    def _missing_facts(self) -> list[str]:
        problems = []
        if self._silent_workers:
            problems.append("a worker did not answer, so its newest requests may be missing")
        if self._lost_facts:
            lost = f"{self._lost_facts} facts were lost while the companion was away"
            problems.append(f"{lost}, so some requests of this run are missing")
        return problems
