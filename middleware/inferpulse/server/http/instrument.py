"""One call that wraps a FastAPI or Starlette app in place."""

from typing import Any

from starlette.applications import Starlette
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.types import ASGIApp

from inferpulse.common.clock import Clock
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.config import Config
from inferpulse.pulse import Pulse
from inferpulse.server.http.middleware import Middleware
from inferpulse.server.http.server_spans import needs_server_span, with_server_span

_ATTRIBUTE = "_inferpulse_middleware"


def instrument(
    app: Starlette, config: Config | None = None, *, clock: Clock | None = None
) -> Pulse:
    """Put inferpulse outside all of the app's middleware, whenever that is added.

    A second call returns the same `Pulse`.
    """
    if not isinstance(app, Starlette):
        raise TypeError(
            f"instrument() takes a FastAPI or Starlette app, not {type(app).__name__}. "
            "Wrap any other ASGI app with `app = inferpulse.Middleware(app)`."
        )
    if (earlier := getattr(app, _ATTRIBUTE, None)) is not None:
        if config is not None and config != earlier.pulse.config:
            raise ValueError("This app is already instrumented, with other settings.")
        pulse: Pulse = earlier.pulse
        return pulse
    if any(isinstance(m.cls, type) and issubclass(m.cls, Middleware) for m in app.user_middleware):
        raise ValueError("This app already has inferpulse.Middleware; use that or instrument().")
    middleware = Middleware(app.router, config, clock=clock)
    setattr(app, _ATTRIBUTE, middleware)
    app.build_middleware_stack = _StackBuilder(app, middleware)  # type: ignore[method-assign]
    if app.middleware_stack is not None:
        middleware.app, app.middleware_stack = app.middleware_stack, middleware
    return middleware.pulse


class _StackBuilder:
    """A class and not a closure, so that the app can still be pickled."""

    def __init__(self, app: Starlette, middleware: Middleware) -> None:
        self._app = app
        self._middleware = middleware
        self._build = app.build_middleware_stack
        self._traced: ASGIApp | None = None

    def __call__(self) -> ASGIApp:
        stack = self._build()
        middleware = self._middleware
        patched_later = self._app.build_middleware_stack is not self
        if patched_later and isinstance(stack, ServerErrorMiddleware):
            # OpenTelemetry's instrumentation was applied after us. It gives up unless it finds
            # the error middleware on top, so we go just inside that.
            middleware.app, stack.app = stack.app, middleware
            return stack
        if self._traced is not None:  # a rebuild: the instrumentation can be applied only once
            middleware.app = stack
            return self._traced
        if (
            isinstance(stack, ServerErrorMiddleware)
            and type(stack.app).__name__ == "OpenTelemetryMiddleware"
        ):
            # It was applied before us. Inside its span, ours nest and our health polls make none.
            traced: Any = stack.app
            middleware.app, traced.app = traced.app, middleware
            return stack
        middleware.app = stack
        try:
            if needs_server_span(self._app, stack, middleware.pulse):
                self._traced = with_server_span(self._app, middleware, middleware.pulse)
                middleware._note_server_span()
        except Exception as error:
            InternalErrors(strict=middleware.pulse.config.strict).record("tracing", error)
        return self._traced or middleware
