"""One node's admin routes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import aiohttp
from msgspec.structs import replace

from inferpulse.companion.store.query.requests import Page
from inferpulse.companion.store.query.selection import MAX_LISTED, Search, Selection, search_in
from inferpulse.companion.store.query.summary import SummaryAnswer
from inferpulse.companion.store.query.usage import Grouping
from inferpulse.schema.codes import OUTCOMES
from inferpulse.schema.event import SCHEMA_VERSION
from inferpulse.schema.runs import RecordedRun, RunDetail, RunsAnswer
from inferpulse.schema.timeline import Timeline
from inferpulse.schema.usage import UsageByRun
from inferpulse_app.client.address import Address, parse_address
from inferpulse_app.client.connection import REQUEST_TIMEOUT, TIMEOUT_S, Connection, Query
from inferpulse_app.client.errors import NodeError, OtherNodeAnswered
from inferpulse_app.client.token import TokenFinder
from inferpulse_app.commands.common import DEFAULT_URL
from inferpulse_app.exits import Exit
from inferpulse_app.records.request_lists import HISTORY_LISTS
from inferpulse_app.records.schema import DrainReport, Incident, ListedIncident, Parsed, State
from inferpulse_app.records.tables import summarize_listed

_MAX_FILE_BYTES = 2**30
# Longer than a node gives its own history, so that it can say what went wrong.
_LONG_TIMEOUT = aiohttp.ClientTimeout(total=70, connect=TIMEOUT_S)
_CONNECT_ONLY_TIMEOUT = aiohttp.ClientTimeout(connect=TIMEOUT_S)

T = TypeVar("T")


class NodeClient(Connection):
    """Ask for `state` before what reads requests: it says which node this is, and its release."""

    lists: Sequence[str] = HISTORY_LISTS

    def __init__(self, address: Address, tokens: TokenFinder) -> None:
        super().__init__(address, tokens)
        # What the answers since the last `state` had to leave out.
        self.problems: list[str] = []
        # The node's name, from its last `/state`.
        self.name: str | None = None
        self._state: State

    @property
    def keeps_history(self) -> bool:
        return self._state.history.enabled

    async def state(self) -> Parsed[State]:
        """Of the node that answered before, for as long as that one can be reached."""
        try:
            answer = await self._json("GET", "/state")
        except OtherNodeAnswered:
            self._node_id = None
            answer = await self._json("GET", "/state")
        version = answer.get("v") if isinstance(answer, dict) and "instance" in answer else None
        if version not in (None, SCHEMA_VERSION):
            why = f"speaks format {version!r:.20}, and this release reads {SCHEMA_VERSION}."
            raise NodeError(Exit.NO_NODE, self.address, why)
        state = self.parse(answer, State)
        self._state, self.problems = state.value, []
        self._node_id, self.name = state.value.node.id, state.value.node.name
        return state

    async def requests(self, wanted: Search) -> list[Timeline]:
        query = {
            "id": ",".join(sorted(wanted.ids)) or None,
            "any_id": wanted.any_id,
            "session": wanted.session,
            "outcome": ",".join(sorted(wanted.outcomes)) or None,
            "sort": "slowest" if wanted.slowest_first else None,
            "limit": wanted.limit,
        }
        timeout = _LONG_TIMEOUT if wanted.has_range else REQUEST_TIMEOUT
        page = await self._select("/requests", wanted, query, Page, timeout)
        self._note(page.problems)
        if page.silent_workers:
            self._note([f"{page.silent_workers} of its workers did not answer"])
        return page.requests

    async def timeline(self, any_id: str) -> Timeline | None:
        try:
            answer = await self._json("GET", f"/requests/{_segment(any_id)}")
        except NodeError as failure:
            if failure.code is Exit.NOT_FOUND:
                return None
            raise
        return self.parse(answer, Timeline).value

    async def usage(self, wanted: Selection, grouping: Grouping) -> UsageByRun:
        query = {"by": "node"}
        if grouping != Grouping():
            query |= {"group_by": ",".join(grouping.by), "utc_offset": grouping.calendar.as_text()}
        usage = await self._select("/usage", wanted, query, UsageByRun)
        self._note(usage.problems)
        return usage

    async def summary(self, wanted: Selection) -> SummaryAnswer:
        if not self.keeps_history:
            # Memory keeps no more of one outcome than a list holds.
            each = (search_in(wanted, outcomes=frozenset([o]), limit=MAX_LISTED) for o in OUTCOMES)
            ended = [one for search in each for one in await self.requests(search)]
            return replace(summarize_listed(ended), oldest_at=None)
        summary = await self._select("/summary", wanted, {}, SummaryAnswer)
        self._note(summary.problems or [])
        return summary

    async def runs(self, wanted: Selection, detail: RunDetail) -> list[RecordedRun]:
        if not self.keeps_history:
            self._note(["it keeps no history"])
            return []
        answer = await self._select("/runs", wanted, {"detail": detail}, RunsAnswer)
        self._note(answer.problems)
        return answer.runs

    async def incidents(self) -> list[ListedIncident]:
        return self._state.incidents

    async def incident(self, incident_id: str) -> Parsed[Incident]:
        path = f"/incidents/{_segment(incident_id)}"
        async with self.open("GET", path, {}, _LONG_TIMEOUT) as response:
            return self.parse(self.decode(await self._read(response, _MAX_FILE_BYTES)), Incident)

    async def trace(self, last_s: float | None, tenant: str | None) -> bytes:
        query = {"last": None if last_s is None else f"{last_s:f}", "tenant": tenant}
        async with self.open("GET", "/trace", query, _LONG_TIMEOUT) as response:
            content = await self._read(response, _MAX_FILE_BYTES)
        if not content.startswith(b'{"traceEvents"'):
            raise self.not_inferpulse_error("not a trace")
        return content

    async def drain(self, *, wait: bool, timeout: float | None) -> Parsed[DrainReport]:
        query = {"wait": str(wait), "timeout": None if timeout is None else f"{timeout:f}"}
        answer = await self._json(
            "POST", "/drain", query, _CONNECT_ONLY_TIMEOUT if wait else REQUEST_TIMEOUT
        )
        return self.parse(answer, DrainReport)

    async def resume(self) -> Parsed[DrainReport]:
        return self.parse(await self._json("DELETE", "/drain"), DrainReport)

    async def _select(
        self,
        path: str,
        wanted: Selection,
        more: Query,
        answer: type[T],
        timeout: aiohttp.ClientTimeout = _LONG_TIMEOUT,
    ) -> T:
        ends = (("since", wanted.since), ("until", wanted.until))
        times = {name: f"{at:f}" for name, at in ends if at is not None}
        query = {**times, "tenant": wanted.tenant, "node": wanted.node, **more}
        async with self.open("GET", path, query, timeout) as response:
            content = await self._read(response, _MAX_FILE_BYTES)
        return self.parse(self.decode(content), answer).value

    def _note(self, problems: list[str]) -> None:
        self.problems = list(dict.fromkeys([*self.problems, *problems]))


def _segment(text: str) -> str:
    return quote(text, safe="", errors="replace")


def client_for(url: str | None, tokens: TokenFinder) -> NodeClient:
    """For a command that asks one node: a name stands for the first address that connects."""
    return NodeClient(parse_address(DEFAULT_URL if url is None else url), tokens)


def with_node(
    url: str | None, token_file: Path | None, work: Callable[[NodeClient], Awaitable[T]]
) -> T:
    async def run() -> T:
        async with client_for(url, TokenFinder(token_file)) as node:
            return await work(node)

    return asyncio.run(run())
