"""Puts the middleware on SGLang's app, which has no flag for that."""

import os
import pkgutil
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from inferpulse import Middleware

# `module:Class`, set by `inferpulse serve`.
MIDDLEWARE_VARIABLE = "_INFERPULSE_SGLANG_MIDDLEWARE"
_OWN_PROBES = ("/ready", "/health_generate")
_ONLY_FAULTED = b'"reasons":["engine_faulted"]'


class SglangMiddleware(Middleware):
    """SGLang's other probes fail too when ours does, as they did during its own drain."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "GET" and self._route_path(scope) in _OWN_PROBES:
            answer: list[Message] = []

            async def keep(message: Message) -> None:
                answer.append(message)

            await super().__call__({**scope, "path": self.pulse.config.health_path}, receive, keep)
            # A generated token is how SGLang recovers from a failed warm-up.
            if answer[0]["status"] != 200 and _ONLY_FAULTED not in answer[-1]["body"]:
                for message in answer:
                    await send(message)
                return
        await super().__call__(scope, receive, send)


def add_middleware(app: Any) -> None:
    """Outside SGLang's own. An app that the user has wrapped is left as it is."""
    added = [entry.cls for entry in app.user_middleware if isinstance(entry.cls, type)]
    if not any(issubclass(cls, Middleware) for cls in added):
        name = os.environ.get(MIDDLEWARE_VARIABLE)
        app.add_middleware(pkgutil.resolve_name(name) if name else SglangMiddleware)
