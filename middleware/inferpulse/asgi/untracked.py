"""Requests that are not inference: they pass through, and only a drain takes note of them."""

from starlette.types import ASGIApp, Receive, Scope, Send

from inferpulse.events.text import clean_text
from inferpulse.node.controller import Node


async def pass_through(
    app: ASGIApp, node: Node, path: str, scope: Scope, receive: Receive, send: Send
) -> None:
    request = node.add_untracked(clean_text(f"{scope.get('method', 'WEBSOCKET')} {path}") or "")
    try:
        await app(scope, receive, send)
    finally:
        node.remove_untracked(request)
