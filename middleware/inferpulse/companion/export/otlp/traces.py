"""Which traces are kept. That is decided when a request has ended, so a bad one is never lost."""

import zlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import lru_cache

import msgspec
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanKind, Status, StatusCode

from inferpulse.common.otel.attributes import SCOPE
from inferpulse.common.otel.recording import MAX_SPAN_EVENTS, SpanWriter, to_context
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.export.exporter import ExportSources
from inferpulse.companion.export.otlp.request_spans import plan_spans
from inferpulse.schema.facts import SpanEnded
from inferpulse.schema.messages import ForApp
from inferpulse.schema.telemetry import Destination, PlannedTrace
from inferpulse.version import __version__

MAX_WAITING_REQUESTS = 4096
MAX_WAITING_SPANS = 32768


class _Collector(SpanProcessor):
    def __init__(self, on_loss: Callable[[str, int], None]) -> None:
        self.spans: deque[ReadableSpan] = deque()
        self._on_loss = on_loss

    def on_end(self, span: ReadableSpan) -> None:
        if not (span.context and span.context.trace_flags.sampled):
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
        self._is_for_app = destination.is_for_app
        self._resource = resource
        self._config = sources.config.export
        self._sources = sources
        self._on_loss = on_loss
        self._ended: deque[Record] = deque()
        self._collector = _Collector(on_loss)
        self._held: list[ReadableSpan] = []
        self._kept_traces: OrderedDict[int, None] = OrderedDict()
        limits = SpanLimits(max_events=MAX_SPAN_EVENTS)
        provider = TracerProvider(resource=resource, shutdown_on_exit=False, span_limits=limits)
        provider.add_span_processor(self._collector)
        self._writer = SpanWriter(provider.get_tracer(SCOPE, __version__))

    def add_span(self, fact: SpanEnded) -> None:
        self._collector.on_end(_as_span(fact, self._resource))

    def request_ended(self, record: Record) -> None:
        """Under the lock."""
        if not self._keeps(record):
            self.sampled_out += 1
        elif len(self._ended) < MAX_WAITING_REQUESTS:
            self._ended.append(record)
        else:
            self._on_loss("otlp_traces", 1)

    def write(self, application: PlannedTrace | None) -> None:
        """That, and the spans of the requests that have ended."""
        by_worker: defaultdict[str | None, list[PlannedTrace]] = defaultdict(list)
        if application is not None:
            by_worker[None].append(application)
        if ended := list(self._ended.copy()):
            self._sources.attribution.update_costs(ended)
        for record in ended:
            self._ended.popleft()
            planned = plan_spans(record, self._sources.request_metrics.provider)
            by_worker[record.context.worker].append(PlannedTrace(planned, record.trace_parent))
            if (trace_id := _trace_id(record)) is not None and not self._in_sample(trace_id):
                self._kept_traces[trace_id] = None
                if len(self._kept_traces) > MAX_WAITING_REQUESTS:
                    self._kept_traces.popitem(last=False)
        for worker, traces in by_worker.items():
            if self._is_for_app:
                self._sources.send_to_app(worker, ForApp(traces))
            for trace in () if self._is_for_app else traces:
                self._writer.write(trace)

    def take_spans(self) -> list[ReadableSpan]:
        """Those to export. The app's spans wait for their request's end, which decides."""
        waiting = self._collector.spans
        spans = self._held + [waiting.popleft() for _ in range(len(waiting))]
        if self._config.sample_ratio >= 1 or self._is_for_app:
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
    return int.from_bytes(record.trace_parent.trace_id) if record.trace_parent else None


def _as_span(fact: SpanEnded, own_resource: Resource) -> ReadableSpan:
    return ReadableSpan(
        fact.name,
        to_context(fact.context),
        to_context(fact.parent) if fact.parent else None,
        own_resource if fact.resource is None else _resource_from(fact.resource),
        fact.attributes,
        [Event(*event) for event in fact.events],
        [Link(to_context(context), attributes) for context, attributes in fact.links],
        SpanKind(fact.kind),
        status=Status(StatusCode(fact.status[0]), fact.status[1]),
        start_time=fact.start_time,
        end_time=fact.end_time,
        instrumentation_scope=fact.scope and _scope_from(*fact.scope),
    )


@lru_cache(256)
def _resource_from(attributes: bytes) -> Resource:
    return Resource(msgspec.json.decode(attributes))


@lru_cache(256)
def _scope_from(name: str, version: str | None, schema_url: str | None) -> InstrumentationScope:
    return InstrumentationScope(name, version, schema_url)
