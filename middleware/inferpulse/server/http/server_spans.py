"""Puts our middleware under exactly one server span, making that span if nobody else does."""

import os
import re
from collections.abc import Iterator
from typing import Any

from starlette.applications import Starlette
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from inferpulse.common.otel.destinations import find_destination
from inferpulse.pulse import Pulse

_OTEL_MIDDLEWARE = "OpenTelemetryMiddleware"
SERVER_SEND = "inferpulse.server_send"


class _ExposeServerSend:
    """Leaves the server's `send` in the scope. The instrumentation's layers act only on a
    response's first and last messages, so a stream's chunks need not pass through them."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[SERVER_SEND] = send
        await self.app(scope, receive, send)


def _find_otel_middleware(stack: Any) -> Any:
    return next(
        (layer for layer in layers_of(stack) if type(layer).__name__ == _OTEL_MIDDLEWARE), None
    )


def needs_server_span(app: Starlette, stack: ASGIApp, pulse: Pulse) -> bool:
    if find_destination(pulse.config.export, "traces") is None or _find_otel_middleware(stack):
        return False
    # Newer FastAPI traces by itself once the app has given it a provider, or asked it to make one.
    native = getattr(app, "_native_telemetry", None)
    settings = getattr(native, "config", None) or {}
    is_ours = type(_global_provider()).__module__.startswith("inferpulse.")
    enabled = native is not None and not is_ours and native.enabled()
    return not (settings.get("tracing") and (enabled or settings.get("auto_configure")))


def with_server_span(app: Any, inner: ASGIApp, pulse: Pulse) -> ASGIApp:
    """The official instrumentation around `inner`, less its span for each chunk, its metrics,
    and anything that a client wrote."""
    from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
    from opentelemetry.metrics import NoOpMeterProvider

    from inferpulse.server.otel.safe_tracing import DeferredProvider

    def provider() -> Any:
        tracing = pulse._get_runtime().tracing
        return tracing and tracing.provider

    config = pulse.config
    paths = (config.health_path, config.metrics_path, config.pulse_path)
    excluded = [f"{re.escape(path)}(/|$)" for path in paths]
    theirs = os.environ.get("OTEL_PYTHON_FASTAPI_EXCLUDED_URLS") or os.environ.get(
        "OTEL_PYTHON_EXCLUDED_URLS"
    )
    builder, app.build_middleware_stack = (
        app.build_middleware_stack,
        lambda: ServerErrorMiddleware(inner),
    )
    try:
        FastAPIInstrumentor.instrument_app(
            app,
            tracer_provider=DeferredProvider(provider, scrubs=lambda name: True),
            meter_provider=NoOpMeterProvider(),
            excluded_urls=",".join(filter(None, [*excluded, theirs])),
            exclude_spans=["receive", "send"],
        )
        stack: ASGIApp = app.build_middleware_stack()
    finally:
        app.build_middleware_stack = builder
    return _ExposeServerSend(stack)


def share_provider(provider: Any) -> None:
    """Let the app's own spans use our provider. The global can be set only once, so what is set
    follows whichever instance started last."""
    from opentelemetry import trace

    from inferpulse.server.otel.safe_tracing import DeferredProvider

    current = trace.get_tracer_provider()
    if isinstance(current, DeferredProvider):
        current.follow(lambda: provider)
    elif isinstance(current, trace.ProxyTracerProvider):
        # Having a provider turns on FastAPI's own telemetry, so its spans are ones that we cause.
        trace.set_tracer_provider(
            DeferredProvider(lambda: provider, lambda name: name == "fastapi")
        )


def _global_provider() -> Any:
    from opentelemetry import trace

    return trace.get_tracer_provider()


def layers_of(stack: Any) -> Iterator[Any]:
    for _ in range(100):  # an `app` attribute may lead in a circle
        if stack is None:
            return
        yield stack
        stack = getattr(stack, "app", None)
