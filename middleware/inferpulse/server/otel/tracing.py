"""Spans that are made in the app's process: the server span, the app's own and a training job's.

Each becomes a fact when it ends, so that the companion samples and exports all of a trace.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import msgspec
from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, SpanProcessor, TracerProvider

from inferpulse.common.clock import Clock
from inferpulse.common.otel.attributes import SCOPE
from inferpulse.common.otel.destinations import app_provider
from inferpulse.common.otel.recording import MAX_SPAN_EVENTS, to_span_id
from inferpulse.schema.facts import SpanEnded
from inferpulse.schema.telemetry import Destination, SpanId
from inferpulse.server.link.link import Link
from inferpulse.version import __version__


class _SpanRecorder(SpanProcessor):
    def __init__(self, link: Link, clock: Clock, *, with_resource: bool) -> None:
        self._link = link
        self._now = clock.monotonic
        self._with_resource = with_resource
        self._resource: tuple[Resource | None, bytes | None] = None, None

    def on_end(self, span: ReadableSpan) -> None:
        if not (span.context and span.context.trace_flags.sampled):
            return
        if self._with_resource and span.resource is not self._resource[0]:
            self._resource = span.resource, msgspec.json.encode(dict(span.resource.attributes))
        scope, status = span.instrumentation_scope, span.status
        ended = SpanEnded(
            self._now(),
            span.name,
            to_span_id(span.context),
            span.parent and to_span_id(span.parent),
            span.kind.value,
            span.start_time,
            span.end_time,
            (status.status_code.value, status.description),
            dict(span.attributes or {}),
            [(one.name, dict(one.attributes or {}), one.timestamp) for one in span.events],
            [(to_span_id(one.context), dict(one.attributes or {})) for one in span.links],
            None if scope is None else (scope.name, scope.version, scope.schema_url),
            self._resource[1],
        )
        self._link.send(ended)


class Tracing:
    def __init__(self, destination: Destination, link: Link, clock: Clock) -> None:
        # False if the provider is the app's.
        self.is_ours = not destination.is_for_app
        self._recorder = _SpanRecorder(link, clock, with_resource=not self.is_ours)
        if not self.is_ours and destination.protocol is not None:
            self.provider.add_span_processor(self._recorder)

    @cached_property
    def provider(self) -> Any:
        if not self.is_ours:
            return app_provider("traces")
        limits = SpanLimits(max_events=MAX_SPAN_EVENTS)
        provider = TracerProvider(resource=Resource({}), shutdown_on_exit=False, span_limits=limits)
        provider.add_span_processor(self._recorder)
        return provider

    @cached_property
    def tracer(self) -> trace.Tracer:
        tracer: trace.Tracer = self.provider.get_tracer(SCOPE, __version__)
        return tracer

    def find_parent(self, headers: Iterable[tuple[bytes, bytes]]) -> SpanId | None:
        """The server span around us, else the caller's."""
        parent = trace.get_current_span().get_span_context()
        if not parent.is_valid:
            carrier = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers}
            parent = trace.get_current_span(
                propagate.extract(carrier, Context())
            ).get_span_context()
        return to_span_id(parent) if parent.is_valid else None
