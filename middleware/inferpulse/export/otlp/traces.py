"""Which traces are kept. That is decided when a request has ended, so a bad one is never lost."""

import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.trace import SpanContext, StatusCode

from inferpulse.export.exporter import ExportSources
from inferpulse.export.otlp import span_writers
from inferpulse.export.otlp.attributes import SCOPE
from inferpulse.export.otlp.destinations import Destination
from inferpulse.export.otlp.request_spans import plan_spans
from inferpulse.requests.record import Record
from inferpulse.version import __version__

MAX_WAITING_REQUESTS = 4096
MAX_WAITING_SPANS = 32768
# A training loop's span holds an event for each window, for hours.
MAX_SPAN_EVENTS = 4096


class _Collector(SpanProcessor):
    def __init__(self, on_loss: Callable[[str, int], None]) -> None:
        self.spans: deque[ReadableSpan] = deque()
        self.open = True
        self._on_loss = on_loss

    def on_end(self, span: ReadableSpan) -> None:
        if not (self.open and span.context and span.context.trace_flags.sampled):
            return
        if len(self.spans) < MAX_WAITING_SPANS:
            self.spans.append(span)
        else:
            self._on_loss("otlp_traces", 1)


class Traces:
    def __init__(
        self,
        destination: Destination,
        resource: Resource,
        sources: ExportSources,
        on_loss: Callable[[str, int], None],
    ) -> None:
        self.sampled_out = 0
        self.provider = destination.app_provider
        self._config = sources.config.export
        self._sources = sources
        self._on_loss = on_loss
        self._ended: deque[Record] = deque()
        self._collector = _Collector(on_loss)
        self._held: list[ReadableSpan] = []
        self._kept_traces: OrderedDict[int, None] = OrderedDict()
        # A vendor's provider may take no processor, and then cannot feed our endpoint.
        if self.provider is None or (
            destination.protocol and not hasattr(self.provider, "add_span_processor")
        ):
            limits = SpanLimits(max_events=MAX_SPAN_EVENTS)
            self.provider = TracerProvider(
                resource=resource, shutdown_on_exit=False, span_limits=limits
            )
        self.is_ours = self.provider is not destination.app_provider
        self._may_skip_sdk = self.is_ours and span_writers.sdk_has_its_defaults()
        if destination.protocol is not None:
            self.provider.add_span_processor(self._collector)
        self.tracer = self.provider.get_tracer(SCOPE, __version__)

    def find_parent(self, headers: Iterable[tuple[bytes, bytes]]) -> SpanContext | None:
        """The server span around us, else the caller's."""
        parent = trace.get_current_span().get_span_context()
        if not parent.is_valid:
            carrier = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers}
            parent = trace.get_current_span(
                propagate.extract(carrier, Context())
            ).get_span_context()
        return parent if parent.is_valid else None

    def request_ended(self, record: Record) -> None:
        """On the request's path, under the lock."""
        if not self._keeps(record):
            self.sampled_out += 1
        elif len(self._ended) < MAX_WAITING_REQUESTS:
            self._ended.append(record)
        else:
            self._on_loss("otlp_traces", 1)

    def record_requests(self, *, may_encode: bool) -> list[bytes]:
        """Returns the spans that did not go through the tracer."""
        encoded: list[bytes] = []
        ended = list(self._ended.copy())
        if ended:
            self._sources.attribution.update_costs(ended)
        for record in ended:
            self._ended.popleft()
            planned = plan_spans(record, self._sources.request_metrics.provider)
            parent = record.trace_parent if isinstance(record.trace_parent, SpanContext) else None
            if may_encode and self._may_skip_sdk:
                encoded += span_writers.encode(planned, parent)
            else:
                span_writers.record_with(self.tracer, planned, parent)
            if (trace_id := _trace_id(record)) is not None and not self._in_sample(trace_id):
                self._kept_traces[trace_id] = None
                if len(self._kept_traces) > MAX_WAITING_REQUESTS:
                    self._kept_traces.popitem(last=False)
        return encoded

    def take_spans(self) -> list[ReadableSpan]:
        """Those to export. The app's spans wait for their request's end, which decides."""
        waiting = self._collector.spans
        spans = self._held + [waiting.popleft() for _ in range(len(waiting))]
        if self._config.sample_ratio >= 1 or not self.is_ours:
            return spans
        # In this order, a request that ends meanwhile is in at least one of the two.
        records = [*self._sources.requests.in_flight(), *self._ended.copy()]
        undecided = {_trace_id(record) for record in records}
        kept, self._held = [], []
        for span in spans:
            if self._keeps_span(span):
                kept.append(span)
            elif span.context and span.context.trace_id in undecided:
                self._held.append(span)
        if (excess := len(self._held) - MAX_WAITING_SPANS) > 0:
            del self._held[:excess]
            self._on_loss("otlp_traces", excess)
        return kept

    def close(self) -> None:
        self._collector.open = False

    def _keeps(self, record: Record) -> bool:
        slow, ended_at = self._config.slow_threshold, record.ended_at or record.received_at
        if record.outcome in ("failed", "timed_out") or (
            slow and ended_at - record.received_at >= slow
        ):
            return True
        return self._in_sample(_trace_id(record) or zlib.crc32(record.id.encode()))

    def _keeps_span(self, span: ReadableSpan) -> bool:
        trace_id, scope = span.context.trace_id if span.context else 0, span.instrumentation_scope
        return (
            (scope is not None and scope.name == SCOPE)
            or span.status.status_code is StatusCode.ERROR
            or trace_id in self._kept_traces
            or self._in_sample(trace_id)
        )

    def _in_sample(self, number: int) -> bool:
        """By the trace id where there is one, so that all nodes keep the same traces."""
        return number & 0xFFFFFFFF < self._config.sample_ratio * 2**32


def _trace_id(record: Record) -> int | None:
    return record.trace_parent.trace_id if isinstance(record.trace_parent, SpanContext) else None
