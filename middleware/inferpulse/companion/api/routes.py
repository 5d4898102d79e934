"""What answers each query, and the event loop on which that runs."""

import asyncio
import gzip
import itertools
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from starlette.datastructures import QueryParams
from starlette.responses import Response
from starlette.types import ASGIApp

from inferpulse.common.clock import call_on
from inferpulse.common.responses import HttpError, Query, json_response
from inferpulse.companion.api.recent import RecentRequests
from inferpulse.companion.api.request_queries import RequestQueries
from inferpulse.companion.api.request_routes import RequestRoutes
from inferpulse.companion.api.saved import HistoryUnavailable, SavedRequests
from inferpulse.companion.api.state_view import describe_node
from inferpulse.companion.export.prometheus import exposition
from inferpulse.companion.export.prometheus.openmetrics import to_openmetrics
from inferpulse.schema import messages
from inferpulse.schema.messages import OPENMETRICS_TYPE, TEXT_TYPE
from inferpulse.schema.series import Series

if TYPE_CHECKING:
    from inferpulse.companion.companion import Companion
    from inferpulse.companion.session import Session


class Routes:
    def __init__(self, companion: "Companion") -> None:
        self.stream_numbers = itertools.count(1)
        self._companion = companion
        self._recent = RecentRequests(companion)
        state_dir = companion.config.state_dir
        self._saved = SavedRequests(state_dir, companion.identity, companion.history)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stopped = asyncio.Event()

    def call(self, callback: Callable[[], object]) -> None:
        """On the loop, which starts with the first query."""
        with self._companion.lock:
            if self._loop is None:
                self._loop = loop = asyncio.SelectorEventLoop()
                arguments = loop, self._stopped
                threading.Thread(None, _run, "inferpulse-queries", arguments, daemon=True).start()
                weakref.finalize(self, call_on, loop, self._stopped.set).atexit = False
        call_on(self._loop, callback)

    def stop(self) -> None:
        if self._loop is not None:
            call_on(self._loop, self._stopped.set)

    async def answer(self, query: messages.Query, asker: "Session", silent_workers: int) -> ASGIApp:
        try:
            return await self._answer(query, asker, silent_workers)
        except HttpError as error:
            return error.response
        except HistoryUnavailable as error:
            return HttpError(503, "history_unavailable", f"There is no answer: {error}.").response

    async def _answer(
        self, query: messages.Query, asker: "Session", silent_workers: int
    ) -> ASGIApp:
        companion, attribution = self._companion, self._companion.attribution
        params, status = QueryParams(query.query_string), asker.worker.status
        assert status is not None  # it comes with each flush
        lost_facts = companion.workers.lost_facts
        queries = RequestQueries(
            self._recent, self._saved, companion.identity, silent_workers, lost_facts
        )
        requests = RequestRoutes(self._recent, queries, companion.bus.now)
        match query.path.split("/", 2)[1:]:
            case ["state"]:
                Query(params, ())
                await attribution.run(attribution.catch_up, False)
                return json_response(describe_node(companion, status))
            case ["metrics"]:
                await attribution.run(attribution.catch_up)
                series = companion.metrics.collect(status)
                return await asyncio.to_thread(_render_metrics, series, params, query.body)
            case ["events"]:
                last_id = dict(query.headers).get(b"last-event-id", b"").decode("latin-1")
                return asker.queries.streams.respond_to(params, last_id, self._recent.our_id)
            case ["incidents", incident_id]:
                Query(params, ())
                return await self._incident(incident_id)
            case ["requests", request_id]:
                return await requests.one_request(params, request_id)
            case ["requests"]:
                return await requests.list_requests(params)
            case ["runs"]:
                await attribution.run(attribution.catch_up)
                await attribution.run(companion.planning.run_log.end_period)
                return await requests.runs(params)
            case [name]:
                listed = (
                    requests.usage,
                    requests.summary,
                    requests.trend,
                    requests.cache,
                    requests.trace,
                )
                return await {route.__name__: route for route in listed}[name](params)
        raise LookupError(query.path)

    async def _incident(self, incident_id: str) -> Response:
        if (entry := self._companion.incidents.listed.get(incident_id)) is None:
            message = f"No incident that is kept has the id {incident_id[:128]!r}."
            raise HttpError(404, "not_found", message)
        try:
            content = await asyncio.to_thread(Path(entry["path"]).read_bytes)
        except OSError as error:
            message = f"The incident's file cannot be read: {error}."
            raise HttpError(404, "not_found", message) from None
        return json_response(msgspec.Raw(content.rstrip()))


def _run(loop: asyncio.AbstractEventLoop, stopped: asyncio.Event) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(stopped.wait())


def _render_metrics(series: list[Series], flags: QueryParams, app_metrics: bytes) -> Response:
    """The server has chosen the `flags`, from the scrape's headers and the app's answer."""
    as_openmetrics = "openmetrics" in flags
    if "convert" in flags and (converted := to_openmetrics(app_metrics)) is not None:
        app_metrics, as_openmetrics = converted, True
    body = exposition.render(
        series, as_openmetrics=as_openmetrics, app_metrics=app_metrics, private="private" in flags
    )
    headers = {
        "content-type": OPENMETRICS_TYPE if as_openmetrics else TEXT_TYPE,
        "vary": "accept, accept-encoding",
    }
    if "gzip" in flags:
        body, headers["content-encoding"] = gzip.compress(body, compresslevel=1), "gzip"
    return Response(body, headers=headers)
