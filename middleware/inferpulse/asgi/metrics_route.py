"""`/metrics`: whatever the app serves there, then ours. The app's own auth decides who may."""

import asyncio
import gzip
import re

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Scope

from inferpulse.asgi.subrequest import Reply, fetch
from inferpulse.events.notices import Notices
from inferpulse.export.metrics.series import Series
from inferpulse.export.node_api import NodeApi
from inferpulse.export.prometheus import exposition
from inferpulse.export.prometheus.openmetrics import to_openmetrics

APP_TIMEOUT_S = 5.0
_WARNING = "app_metrics"
_AUTH_REFUSALS = (401, 403, 407)
_ACCEPTS_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(\.0*)?\s*(,|$))", re.IGNORECASE)


async def serve_metrics(
    notices: Notices, api: NodeApi, app: ASGIApp, request: Request, private: bool
) -> Response:
    """`private` says that the scrape bears one of our tokens. That is enough for our own series."""
    accept = request.headers.get("accept", "").lower()
    as_openmetrics = "application/openmetrics-text" in accept
    reply = await _fetch_app_metrics(notices, app, request, as_openmetrics)
    app_metrics = b""
    if private and reply is not None and reply.status in _AUTH_REFUSALS:
        reply = None
    if reply is not None:
        content_type = reply.headers.get("content-type", "text/plain").lower()
        if reply.status != 200:
            return _relay(reply)
        if content_type.startswith(("text/plain", "application/openmetrics-text")):
            if exposition.is_exposition(reply.body):
                wants_exemplars = private and as_openmetrics
                app_metrics, as_openmetrics = bytes(reply.body), "openmetrics" in content_type
                if wants_exemplars and not as_openmetrics:
                    converted = await asyncio.to_thread(to_openmetrics, app_metrics)
                    if converted is not None:
                        app_metrics, as_openmetrics = converted, True
        elif "json" in content_type and not as_openmetrics and "text/plain" not in accept:
            return _relay(reply)  # not a scraper: it came for the app's own format
    compress = _ACCEPTS_GZIP.search(request.headers.get("accept-encoding", "")) is not None
    ours = await api.series()
    body = await asyncio.to_thread(_encode, ours, app_metrics, as_openmetrics, compress, private)
    headers = {
        "content-type": exposition.OPENMETRICS_TYPE if as_openmetrics else exposition.TEXT_TYPE,
        "vary": "accept, accept-encoding",
        **({"content-encoding": "gzip"} if compress else {}),
    }
    return Response(body, headers=headers)


async def _fetch_app_metrics(
    notices: Notices, app: ASGIApp, request: Request, as_openmetrics: bool
) -> Reply | None:
    """`None` if the app failed, or has no such route. Ours are then served alone."""
    replaced = (b"accept", b"accept-encoding", b"if-none-match", b"if-modified-since", b"range")
    wanted = exposition.OPENMETRICS_TYPE if as_openmetrics else exposition.TEXT_TYPE
    headers = [header for header in request.scope["headers"] if header[0] not in replaced]
    headers += [(b"accept", wanted.encode() + b", */*;q=0.1"), (b"accept-encoding", b"identity")]
    # In a task of its own, so that a `CancelledError` from the app is not taken for our own.
    asking = asyncio.create_task(
        _fetch(app, {**request.scope, "method": "GET", "headers": headers})
    )
    try:
        await asyncio.wait([asking], timeout=APP_TIMEOUT_S)
    finally:
        timed_out = asking.cancel()
    if timed_out:
        problem = f"gave no answer in {APP_TIMEOUT_S:g} s"
    elif error := asyncio.CancelledError() if asking.cancelled() else asking.exception():
        problem = f"raised {type(error).__name__}"
    elif not (reply := asking.result()).complete:
        problem = "broke off"
    # 501 is how llama.cpp says that its metrics are turned off.
    elif reply.status >= 500 and reply.status != 501:
        problem = f"answered {reply.status}"
    else:
        notices.clear(_WARNING, "wire")
        is_relayed = reply.status in (200, *_AUTH_REFUSALS) or 300 <= reply.status < 400
        return reply if is_relayed else None
    message = f"the app's own metrics route {problem}, so its series are missing from ours"
    notices.warn(_WARNING, message, "wire")
    return None


async def _fetch(app: ASGIApp, scope: Scope) -> Reply:
    reply = await fetch(app, scope)
    is_text = "json" not in reply.headers.get("content-type", "")
    if reply.status == 200 and is_text and reply.headers.get("content-encoding") == "gzip":
        reply.body[:] = await asyncio.to_thread(gzip.decompress, reply.body)
    return reply


def _encode(
    series: list[Series], app_metrics: bytes, as_openmetrics: bool, compress: bool, private: bool
) -> bytes:
    body = exposition.render(
        series, as_openmetrics=as_openmetrics, app_metrics=app_metrics, private=private
    )
    return gzip.compress(body, compresslevel=1) if compress else body


def _relay(reply: Reply) -> Response:
    response = Response(bytes(reply.body), reply.status)
    response.raw_headers = reply.raw_headers
    return response
