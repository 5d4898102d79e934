"""`/metrics`: whatever the app serves there, then ours. The app's own auth decides who may."""

import asyncio
import gzip
import re

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from inferpulse.asgi.subrequest import Reply, fetch
from inferpulse.events.notices import Notices
from inferpulse.export.metrics.series import Series
from inferpulse.export.node_api import NodeApi
from inferpulse.export.prometheus import exposition

APP_TIMEOUT_S = 5.0
_WARNING = "app_metrics"
_ACCEPTS_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(\.0*)?\s*(,|$))", re.IGNORECASE)


async def serve_metrics(notices: Notices, api: NodeApi, app: ASGIApp, request: Request) -> Response:
    accept = request.headers.get("accept", "").lower()
    as_openmetrics = "application/openmetrics-text" in accept
    reply = await _fetch_app_metrics(notices, app, request, as_openmetrics)
    app_metrics = b""
    if reply is not None and reply.status not in (404, 405):
        content_type = reply.headers.get("content-type", "text/plain").lower()
        if reply.status != 200:
            return _relay(reply)
        if content_type.startswith(("text/plain", "application/openmetrics-text")):
            if exposition.is_exposition(body := _decoded(reply)):
                app_metrics, as_openmetrics = body, "openmetrics" in content_type
        elif "json" in content_type and not as_openmetrics and "text/plain" not in accept:
            return _relay(reply)  # not a scraper: it came for the app's own format
    compress = _ACCEPTS_GZIP.search(request.headers.get("accept-encoding", "")) is not None
    ours = await api.series()
    body = await asyncio.to_thread(_encode, ours, app_metrics, as_openmetrics, compress)
    headers = {
        "content-type": exposition.OPENMETRICS_TYPE if as_openmetrics else exposition.TEXT_TYPE,
        "vary": "accept, accept-encoding",
        **({"content-encoding": "gzip"} if compress else {}),
    }
    return Response(body, headers=headers)


async def _fetch_app_metrics(
    notices: Notices, app: ASGIApp, request: Request, as_openmetrics: bool
) -> Reply | None:
    """`None` if the app failed. Ours are then served alone: that is when they are needed most."""
    replaced = (b"accept", b"accept-encoding", b"if-none-match", b"if-modified-since", b"range")
    wanted = exposition.OPENMETRICS_TYPE if as_openmetrics else exposition.TEXT_TYPE
    headers = [header for header in request.scope["headers"] if header[0] not in replaced]
    headers += [(b"accept", wanted.encode() + b", */*;q=0.1"), (b"accept-encoding", b"identity")]
    try:
        async with asyncio.timeout(APP_TIMEOUT_S):
            reply = await fetch(app, {**request.scope, "method": "GET", "headers": headers})
    except Exception as error:
        problem = f"raised {type(error).__name__}"
    else:
        # 501 is how llama.cpp says that its metrics are turned off.
        if reply.status == 501 or (reply.status < 500 and reply.complete):
            notices.clear(_WARNING, "wire")
            return None if reply.status == 501 else reply
        problem = f"answered {reply.status}" if reply.complete else "broke off"
    message = f"the app's own metrics route {problem}, so its series are missing from ours"
    notices.warn(_WARNING, message, "wire")
    return None


def _decoded(reply: Reply) -> bytes:
    zipped = reply.headers.get("content-encoding") == "gzip"
    return gzip.decompress(reply.body) if zipped else bytes(reply.body)


def _encode(
    series: list[Series], app_metrics: bytes, as_openmetrics: bool, compress: bool
) -> bytes:
    body = exposition.render(series, as_openmetrics=as_openmetrics, app_metrics=app_metrics)
    return gzip.compress(body, compresslevel=1) if compress else body


def _relay(reply: Reply) -> Response:
    response = Response(bytes(reply.body), reply.status)
    response.raw_headers = reply.raw_headers
    return response
