"""Tracers for the instrumentation that we set up, which may not export what a client wrote.

They find their provider when a span starts: the instrumentation has to be in place before the app
has started, and before we know where spans will go.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Span, SpanContext, Status, StatusCode, Tracer, TracerProvider

from inferpulse.schema.text import clean_text

_WITH_QUERY = ("http.url", "http.target", "url.full")
_LEFT_OUT = ("url.query", "exception.message", "exception.stacktrace")


class DeferredProvider(TracerProvider):
    def __init__(
        self, resolve: Callable[[], TracerProvider | None], scrubs: Callable[[str], bool]
    ) -> None:
        """`scrubs` says, by a tracer's name, whether its spans are ones that we cause."""
        self.resolve = resolve
        self._scrubs = scrubs

    def follow(self, resolve: Callable[[], TracerProvider | None]) -> None:
        self.resolve = resolve

    def get_tracer(self, instrumenting_module_name: str, *args: Any, **kwargs: Any) -> Tracer:
        def open_on(provider: TracerProvider) -> Tracer:
            return provider.get_tracer(instrumenting_module_name, *args, **kwargs)

        return _DeferredTracer(self, open_on, self._scrubs(instrumenting_module_name))


class _DeferredTracer(Tracer):
    def __init__(
        self, deferred: DeferredProvider, open_on: Callable[[TracerProvider], Tracer], scrub: bool
    ) -> None:
        self._deferred = deferred
        self._open_on = open_on
        self._scrub = scrub
        self._current: tuple[TracerProvider | None, Tracer] = None, trace.NoOpTracer()

    def start_span(self, name: str, *args: Any, **kwargs: Any) -> Span:
        if (provider := self._deferred.resolve()) is not self._current[0]:
            self._current = provider, self._open_on(provider or trace.NoOpTracerProvider())
        if not self._scrub:
            return self._current[1].start_span(name, *args, **kwargs)
        given = dict(kwargs.get("attributes") or {})
        kwargs["attributes"] = _scrubbed(given)
        return _ScrubbedSpan(self._current[1].start_span(name, *args, **kwargs), given)

    @contextmanager
    def start_as_current_span(  # type: ignore[override]
        self, name: str, *args: Any, end_on_exit: bool = True, **kwargs: Any
    ) -> Iterator[Span]:
        on_error = {
            key: kwargs[key]
            for key in ("record_exception", "set_status_on_exception")
            if key in kwargs
        }
        with trace.use_span(
            self.start_span(name, *args, **kwargs), end_on_exit, **on_error
        ) as span:
            yield span


class _ScrubbedSpan(Span):
    def __init__(self, span: Span, given: Mapping[str, Any]) -> None:
        self._span = span
        # What it was started with, until anything is set. The instrumentation sets it all again.
        self._given: Mapping[str, Any] | None = given

    def __getattr__(self, name: str) -> Any:
        return getattr(self._span, name)

    def set_attribute(self, key: str, value: Any) -> None:
        self.set_attributes({key: value})

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        given, self._given = self._given, None
        if attributes != given:
            self._span.set_attributes(_scrubbed(attributes))

    def add_event(self, name: str, attributes: Any = None, timestamp: int | None = None) -> None:
        self._span.add_event(name, _scrubbed(attributes), timestamp)

    def add_link(self, context: SpanContext, attributes: Any = None) -> None:
        self._span.add_link(context, attributes)

    def record_exception(self, exception: BaseException, *args: Any, **kwargs: Any) -> None:
        self._span.add_event("exception", {"exception.type": type(exception).__qualname__})

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        self._span.set_status(status.status_code if isinstance(status, Status) else status)

    def update_name(self, name: str) -> None:
        self._span.update_name(name)

    def get_span_context(self) -> SpanContext:
        return self._span.get_span_context()

    def is_recording(self) -> bool:
        return self._span.is_recording()

    def end(self, end_time: int | None = None) -> None:
        self._span.end(end_time)


def _scrubbed(attributes: Mapping[str, Any] | None) -> dict[str, Any]:
    kept = {key: value for key, value in (attributes or {}).items() if key not in _LEFT_OUT}
    for key, value in kept.items():
        if isinstance(value, str) and key.startswith(("http.", "url.", "user_agent.")):
            kept[key] = clean_text(value.partition("?")[0] if key in _WITH_QUERY else value) or ""
    return kept
