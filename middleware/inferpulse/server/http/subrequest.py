"""Asks the wrapped app for one of its own routes, without going through the server."""

import asyncio
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Scope

MAX_REPLY_BYTES = 64 * 1024 * 1024


@dataclass(slots=True)
class Reply:
    status: int = 500
    raw_headers: list[tuple[bytes, bytes]] = field(default_factory=list)
    body: bytearray = field(default_factory=bytearray)
    complete: bool = False

    @property
    def headers(self) -> Headers:
        return Headers(raw=self.raw_headers)


def scope_for(base: Scope, path: str, headers: list[tuple[bytes, bytes]]) -> Scope:
    """A GET for `path`, with what a server's scope would carry. `base` may be a lifespan's."""
    root_path = base.get("root_path", "")
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "method": "GET",
        "scheme": base.get("scheme", "http"),
        "root_path": root_path,
        "path": root_path + path,
        "raw_path": (root_path + path).encode(),
        "query_string": b"",
        "headers": headers,
        "client": ("127.0.0.1", 0),
        "server": base.get("server", ("127.0.0.1", 80)),
        "state": dict(base.get("state", ())),
        **({"app": base["app"]} if "app" in base else {}),
    }


async def fetch(app: ASGIApp, scope: Scope) -> Reply:
    """Follows the redirect that adds a slash. The caller sets the timeout, and an exception
    from the app is the caller's too."""
    reply = await _call(app, dict(scope))
    location = reply.headers.get("location", "").partition("?")[0]
    if 300 <= reply.status < 400 and location.endswith(scope["path"] + "/"):
        path = scope["path"] + "/"
        return await _call(app, {**scope, "path": path, "raw_path": path.encode()})
    return reply


async def _call(app: ASGIApp, scope: Scope) -> Reply:
    reply, done = Reply(), asyncio.Event()
    unread: list[Message] = [{"type": "http.request", "body": b"", "more_body": False}]

    async def receive() -> Message:
        if unread:
            return unread.pop()
        await done.wait()
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            reply.status = message["status"]
            reply.raw_headers = [(k.lower(), v) for k, v in message.get("headers", ())]
        elif message["type"] == "http.response.body":
            reply.body += message.get("body", b"")
            if len(reply.body) > MAX_REPLY_BYTES:
                raise OverflowError(f"the app's reply is over {MAX_REPLY_BYTES} bytes")
            if not message.get("more_body"):
                reply.complete = True
                done.set()

    await app(scope, receive, send)
    return reply
