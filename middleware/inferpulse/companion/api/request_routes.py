"""The routes under `/pulse` that tell of requests: lists, timelines, usage and trends."""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec.structs import asdict, replace
from starlette.datastructures import QueryParams
from starlette.responses import Response

from inferpulse.common.responses import HttpError, Query, json_response
from inferpulse.companion.analysis.requests.search import Search, Selection
from inferpulse.companion.api.recent import RecentRequests
from inferpulse.companion.api.request_queries import RequestQueries
from inferpulse.companion.api.trace import request_events
from inferpulse.companion.store.history.rows import UNFINISHED
from inferpulse.companion.store.history.summary import summarize
from inferpulse.companion.store.history.trend import read_trend
from inferpulse.config.parsers import one_of, parse_duration, parse_positive_duration, whole_number
from inferpulse.config.times import parse_time
from inferpulse.schema.codes import OUTCOMES

DEFAULT_LISTED = 100
MAX_LISTED = 1000
DEFAULT_TREND_S = 3600.0
_SELECTION = ("since", "until", "tenant", "node")


class RequestRoutes:
    def __init__(
        self, recent: RecentRequests, queries: RequestQueries, now: Callable[[], float]
    ) -> None:
        self._recent = recent
        self._queries = queries
        self._now = now

    async def list_requests(self, params: QueryParams) -> Response:
        filters = ("id", "any_id", "outcome", "model", "client_id", "min_duration", *_SELECTION)
        query = Query(params, (*filters, "sort", "limit"))
        search = Search(
            **asdict(self._selection(query)),
            ids=query.many("id", str),
            any_id=query.one("any_id", str),
            outcomes=query.many("outcome", one_of("in_flight", *OUTCOMES, UNFINISHED)),
            model=query.one("model", str),
            client_id=query.one("client_id", str),
            min_duration=query.one("min_duration", parse_duration) or 0,
            slowest_first=query.one("sort", one_of("newest", "slowest")) == "slowest",
            limit=query.one("limit", whole_number(1, MAX_LISTED)) or DEFAULT_LISTED,
        )
        return json_response((await self._queries.search(search)).as_json())

    async def one_request(self, params: QueryParams, request_id: str) -> Response:
        Query(params, ())
        timeline, silent_workers, problems = await self._queries.find(request_id)
        if timeline is not None:
            return json_response(timeline)
        where = "history" if self._queries.has_history else "recent history"
        message = f"No request in flight or in {where} has the id {request_id[:128]!r}."
        if silent_workers:
            message += f" But {silent_workers} of the node's workers did not answer."
        raise HttpError(404, "not_found", message + "".join(f" But {one}." for one in problems))

    async def usage(self, params: QueryParams) -> Response:
        query = Query(params, (*_SELECTION, "by"))
        selection, by_node = self._selection(query), query.one("by", one_of("node")) is not None
        if selection.has_range:
            self._require_history()
        usage = await self._queries.usage(selection)
        return json_response(usage.as_json(selection.tenant, by_node=by_node))

    async def summary(self, params: QueryParams) -> Response:
        selection = self._selection(Query(params, _SELECTION))
        self._require_history()
        return json_response(await self._queries.describe_range(summarize, selection))

    async def trend(self, params: QueryParams) -> Response:
        selection = self._selection(Query(params, _SELECTION))
        self._require_history()
        until = self._now() if selection.until is None else selection.until
        since = until - DEFAULT_TREND_S if selection.since is None else selection.since
        selection = _checked(replace(selection, since=since, until=until))
        return json_response(await self._queries.describe_range(read_trend, selection))

    async def trace(self, params: QueryParams) -> Response:
        query = Query(params, ("last", "tenant"))
        last, tenant = query.one("last", parse_positive_duration), query.one("tenant", str)
        since = 0.0 if last is None else self._now() - last
        found = await self._recent.search(Search(tenant=tenant, limit=MAX_LISTED))
        events: list[Any] = await self._recent.step_trace(since)
        events += await asyncio.to_thread(lambda: list(request_events(found.requests, since)))
        return json_response({"traceEvents": events, "displayTimeUnit": "ms"})

    def _selection(self, query: Query) -> Selection:
        now = self._now()
        since, until = (query.one(end, lambda t: parse_time(t, now)) for end in ("since", "until"))
        tenant, node = query.one("tenant", str), query.one("node", str)
        return _checked(Selection(since=since, until=until, tenant=tenant, node=node))

    def _require_history(self) -> None:
        if not self._queries.has_history:
            raise HttpError(409, "history_off", "This needs history, and that setting is off.")


def _checked(selection: Selection) -> Selection:
    since, until = selection.since, selection.until
    if since is not None and until is not None and since > until:
        message = f"The range ends {since - until:.0f} s before it begins: since is after until."
        raise HttpError(400, "bad_parameter", message)
    return selection
