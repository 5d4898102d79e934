"""`/metrics`: whatever the app serves there, then ours. The app's own auth decides who may."""

import asyncio
import gzip
import re

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Scope

from inferpulse.common.notices import Notices
from inferpulse.schema.messages import OPENMETRICS_TYPE, TEXT_TYPE
from inferpulse.server.http.forwarding import CompanionAway, Forwarder
from inferpulse.server.http.subrequest import Reply, fetch

APP_TIMEOUT_S = 5.0
_WARNING = "app_metrics"
_AUTH_REFUSALS = (401, 403, 407)
_FIRST_LINE = re.compile(rb'\s*(#|\Z|[a-zA-Z_:{][\w:]*(\{.*\}|".*\})? +[-+\dNI])')
_ACCEPTS_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(\.0*)?\s*(,|$))", re.IGNORECASE)


async def serve_metrics(
    notices: Notices, forwarder: Forwarder, app: ASGIApp, request: Request, private: bool
) -> ASGIApp:
    """`private` says that the scrape bears one of our tokens. That is enough for our own series."""
    accept = request.headers.get("accept", "").lower()
    as_openmetrics = wants_openmetrics = "application/openmetrics-text" in accept
    reply = await _fetch_app_metrics(notices, app, request, as_openmetrics)
    app_metrics = b""
    if private and reply is not None and reply.status in _AUTH_REFUSALS:
        reply = None
    if reply is not None:
        content_type = reply.headers.get("content-type", "text/plain").lower()
        if reply.status != 200:
            return _relay(reply)
        if content_type.startswith(("text/plain", "application/openmetrics-text")):
            if _FIRST_LINE.match(reply.body):
                app_metrics, as_openmetrics = bytes(reply.body), "openmetrics" in content_type
        elif "json" in content_type and not as_openmetrics and "text/plain" not in accept:
            return _relay(reply)  # not a scraper: it came for the app's own format
    compress = _ACCEPTS_GZIP.search(request.headers.get("accept-encoding", "")) is not None
    flags = {
        "private": private,
        "gzip": compress,
        "openmetrics": as_openmetrics,
        # Only that format has exemplars.
        "convert": private and wants_openmetrics and not as_openmetrics,
    }
    query = "&".join(f"{name}=1" for name, is_set in flags.items() if is_set)
    try:
        return await forwarder.ask("/metrics", query.encode(), body=app_metrics)
    except CompanionAway:  # routers steer by the engine's own series, so those must still come
        if reply is not None and app_metrics:
            return Response(app_metrics, media_type=reply.headers.get("content-type"))
        return Response("inferpulse's companion is not answering.\n", 503, media_type="text/plain")


async def _fetch_app_metrics(
    notices: Notices, app: ASGIApp, request: Request, as_openmetrics: bool
) -> Reply | None:
    """`None` if the app failed, or has no such route. Ours are then served alone."""
    replaced = (b"accept", b"accept-encoding", b"if-none-match", b"if-modified-since", b"range")
    wanted = OPENMETRICS_TYPE if as_openmetrics else TEXT_TYPE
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


def _relay(reply: Reply) -> Response:
    response = Response(bytes(reply.body), reply.status)
    response.raw_headers = reply.raw_headers
    return response
