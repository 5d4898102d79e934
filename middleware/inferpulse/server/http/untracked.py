"""Requests that are not inference: they pass through, and only a drain takes note of them."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from inferpulse.common.notices import Notices
from inferpulse.schema.text import clean_text
from inferpulse.server.node.controller import Node
from inferpulse.server.requests.handle import leave_ended_exchange

MAX_HINTS = 8


class RouteHints:
    """Tells the operator, once for each, of POST and PUT routes that answer and are not tracked."""

    def __init__(self, notices: Notices, *, enabled: bool) -> None:
        self._notices = notices
        self._enabled = enabled
        self._routes: set[str] = set()

    def watch(self, path: str, scope: Scope, send: Send) -> Send:
        """Only a success counts, so that a client cannot make up a route."""
        if not self._enabled or len(self._routes) >= MAX_HINTS or not _has_input(scope):
            return send

        async def watch_send(message: Message) -> None:
            if message["type"] == "http.response.start" and message.get("status", 0) < 300:
                self._hint(scope["method"], _route_of(path, scope))
            await send(message)

        return watch_send

    def _hint(self, method: str, route: str) -> None:
        if len(self._routes) < MAX_HINTS:
            self._routes.add(route)
            message = (
                f"{method} {route} is not tracked. If it is inference, add it to the "
                "inference_paths setting (INFERPULSE_INFERENCE_PATHS)."
            )
            self._notices.warn(f"untracked:{route}", message, "node")


def _has_input(scope: Scope) -> bool:
    """A request with no body and no query has no prompt. Over HTTP/2 no header need tell."""
    headers = dict(scope["headers"])
    has_body = headers.get(b"content-length", b"0") != b"0" or b"transfer-encoding" in headers
    is_unsized = b"content-length" not in headers and b"content-type" in headers
    return bool(has_body or is_unsized or scope.get("query_string"))


def _route_of(path: str, scope: Scope) -> str:
    """With each parameter's name in place of its value, as `inference_paths` takes it."""
    parameters = scope.get("path_params", {})
    template = getattr(scope.get("route"), "path_format", "") if parameters else ""
    # A route's own template lacks the prefix under which it is mounted.
    prefix = path.rsplit("/", template.count("/"))[0]
    for name, value in parameters.items():
        if f"{{{name}}}" not in template:
            prefix = f"{prefix}/".replace(f"/{value}/", f"/{{{name}}}/", 1)[:-1]
    return clean_text(prefix + template) or "/"


async def pass_through(
    app: ASGIApp, node: Node, path: str, scope: Scope, receive: Receive, send: Send
) -> None:
    leave_ended_exchange()
    request = node.add_untracked(clean_text(f"{scope.get('method', 'WEBSOCKET')} {path}") or "")
    try:
        await app(scope, receive, send)
    finally:
        node.remove_untracked(request)
