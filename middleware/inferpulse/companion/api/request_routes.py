"""The routes under `/pulse` that tell of requests: lists, timelines, usage, trends and runs."""

import asyncio
from collections.abc import Callable, Sequence
from datetime import UTC, tzinfo
from typing import Any, cast, get_args

from msgspec.structs import asdict, replace
from starlette.datastructures import QueryParams
from starlette.responses import Response

from inferpulse.common.responses import HttpError, Query, json_response
from inferpulse.companion.api.recent import RecentRequests
from inferpulse.companion.api.request_queries import RequestQueries, needs_history
from inferpulse.companion.api.trace import request_events
from inferpulse.companion.store.query.runs import read_runs
from inferpulse.companion.store.query.selection import MAX_LISTED, Position, Search, Selection
from inferpulse.companion.store.query.summary import cache_report, summarize, trend
from inferpulse.companion.store.query.usage import Grouping
from inferpulse.parsing.times import parse_time
from inferpulse.parsing.values import one_of, parse_duration, parse_positive_duration, whole_number
from inferpulse.schema.codes import OUTCOMES
from inferpulse.schema.runs import RunDetail
from inferpulse.schema.timeline import IN_FLIGHT, UNFINISHED
from inferpulse.schema.usage import Calendar, UsageByRun, merge_usage, parse_dimensions

DEFAULT_LISTED = 100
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
        filters = ("id", "any_id", "outcome", "model", "client_id", "session", "min_duration")
        query = Query(params, (*filters, *_SELECTION, "sort", "limit", "after"))
        search = Search(
            **asdict(self._selection(query)),
            ids=query.many("id", str),
            any_id=query.one("any_id", str),
            outcomes=query.many("outcome", one_of(IN_FLIGHT, *OUTCOMES, UNFINISHED)),
            model=query.one("model", str),
            client_id=query.one("client_id", str),
            session=query.one("session", str),
            min_duration=query.one("min_duration", parse_duration) or 0,
            slowest_first=query.one("sort", one_of("newest", "slowest")) == "slowest",
            limit=query.one("limit", whole_number(1, MAX_LISTED)) or DEFAULT_LISTED,
            after=query.one("after", Position.parse),
        )
        return await _as_json(await self._queries.search(search))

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
        query = Query(params, (*_SELECTION, "group_by", "utc_offset", "by"))
        calendar = query.one("utc_offset", Calendar.parse) or Calendar()
        grouping = Grouping(query.joined("group_by", parse_dimensions) or ("tenant",), calendar)
        selection = self._selection(query, calendar.zone_at(self._now()))
        with_runs = query.one("by", one_of("node")) is not None
        if needs_history(selection, grouping):
            self._require_history()
        found = await self._queries.usage(selection, grouping)
        return await asyncio.to_thread(_usage_json, found, grouping.by, with_runs=with_runs)

    async def summary(self, params: QueryParams) -> Response:
        selection = self._selection(Query(params, _SELECTION))
        self._require_history()
        return await _as_json(await self._queries.add_up(lambda r: summarize(r, selection)))

    async def trend(self, params: QueryParams) -> Response:
        selection = self._selection(Query(params, _SELECTION))
        self._require_history()
        until = self._now() if selection.until is None else selection.until
        since = until - DEFAULT_TREND_S if selection.since is None else selection.since
        selection = _checked(replace(selection, since=since, until=until))
        return json_response(await self._queries.add_up(lambda r: trend(r, selection)))

    async def cache(self, params: QueryParams) -> Response:
        selection = self._selection(Query(params, _SELECTION))
        self._require_history()
        return await _as_json(await self._queries.add_up(lambda r: cache_report(r, selection)))

    async def runs(self, params: QueryParams) -> Response:
        query = Query(params, ("since", "until", "node", "detail"))
        selection = self._selection(query)
        detail = cast(RunDetail, query.one("detail", one_of(*get_args(RunDetail))) or "setup")
        self._require_history()
        return await _as_json(await self._queries.add_up(lambda r: read_runs(r, selection, detail)))

    async def trace(self, params: QueryParams) -> Response:
        query = Query(params, ("last", "tenant"))
        last, tenant = query.one("last", parse_positive_duration), query.one("tenant", str)
        since = 0.0 if last is None else self._now() - last
        found = await self._recent.search(Search(tenant=tenant, limit=MAX_LISTED))
        events: list[Any] = await self._recent.step_trace(since)
        events += await asyncio.to_thread(lambda: list(request_events(found.requests, since)))
        return json_response({"traceEvents": events, "displayTimeUnit": "ms"})

    def _selection(self, query: Query, zone: tzinfo = UTC) -> Selection:
        now = self._now()
        since, until = (
            query.one(end, lambda t: parse_time(t, now, zone)) for end in ("since", "until")
        )
        tenant, node = query.one("tenant", str), query.one("node", str)
        return _checked(Selection(since=since, until=until, tenant=tenant, node=node))

    def _require_history(self) -> None:
        if not self._queries.has_history:
            raise HttpError(409, "history_off", "This needs history, and that setting is off.")


async def _as_json(answer: object) -> Response:
    """For one that may be long."""
    return await asyncio.to_thread(json_response, answer)


def _usage_json(found: UsageByRun, by: Sequence[str], *, with_runs: bool) -> Response:
    if with_runs:
        runs = [run for run in found.nodes if run.tenants or run.idle]
        return json_response(replace(found, nodes=runs))
    total = merge_usage(found.nodes, by)
    notes = {"idle": total.idle, "rounded": found.rounded, "problems": found.problems}
    return json_response({"tenants": total.tenants, **{k: v for k, v in notes.items() if v}})


def _checked(selection: Selection) -> Selection:
    since, until = selection.since, selection.until
    if since is not None and until is not None and since > until:
        message = f"The range ends {since - until:.0f} s before it begins: since is after until."
        raise HttpError(400, "bad_parameter", message)
    return selection
