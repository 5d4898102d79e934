"""When OTLP data is built and sent: on an interval, after enough samples, and at the end."""

import threading
import time

from inferpulse.common.clock import on_event_loop
from inferpulse.common.otel.attributes import build_resource
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.events.subscription import Subscription
from inferpulse.companion.export.exporter import Exporter, ExportSources
from inferpulse.companion.export.otlp.application_span import ApplicationSpan
from inferpulse.companion.export.otlp.logs import Logs, is_logged
from inferpulse.companion.export.otlp.metrics import AppReadings, to_otlp
from inferpulse.companion.export.otlp.sender import Sender
from inferpulse.companion.export.otlp.traces import Traces
from inferpulse.schema.event import Event
from inferpulse.schema.facts import SpanEnded
from inferpulse.schema.kinds.event_system import EventsSampled
from inferpulse.schema.messages import ForApp

FORCED_FLUSH_GAP_S = 1.0


class OtlpExporter(Exporter):
    def __init__(self, sources: ExportSources) -> None:
        config, bus, health, serving = sources.config, sources.bus, sources.health, sources.serving
        self._config = export = config.export
        self._bus = bus
        self._sources = sources
        destinations = sources.destinations
        self._resource = build_resource(export, sources.node_id, sources.pid)
        self._started_ns = time.time_ns()
        self._senders = {
            signal: Sender(where, export, health, self._count_loss)
            for signal, where in destinations.items()
            if where.protocol is not None
        }
        self._traces = self._logs = self._app_readings = self._application = None
        if where := destinations.get("traces"):
            self._traces = Traces(where, self._resource, sources, self._count_loss)
            if serving:  # a job has an application span of its own
                self._application = ApplicationSpan(config, bus, sources.steps)
        if "logs" in self._senders:
            self._logs = Logs(self._resource)
        if (where := destinations.get("metrics")) and where.is_for_app:
            self._app_readings = AppReadings(sources.request_metrics, self._count_loss)
        self._samples = self._reported_sampled_out = 0
        self._flushed_at, self._forced_at = time.monotonic(), -FORCED_FLUSH_GAP_S
        # Without a server and without async export, the caller's samples drive the interval too.
        self._in_background = serving or export.async_export
        self._building = threading.Lock()
        self._flush_requested, self._closing = threading.Event(), threading.Event()
        self._events = Subscription(
            "otlp", lambda: None, is_logged, internal=True, downstream_fullness=self._fullness
        )
        self._earlier = list(filter(is_logged, bus.subscribe(self._events, after_seq=0).events))
        sources.requests.on_ended(self._request_ended)
        self._thread = threading.Thread(target=self._run, name="inferpulse-otlp", daemon=True)
        self._thread.start()

    def add_samples(self, count: int) -> None:
        self._samples += count
        if self._config.async_export or on_event_loop():
            if self._batch_is_full() or (not self._in_background and self._interval_is_over()):
                self._flush_requested.set()
        elif self._interval_is_over() or (self._batch_is_full() and self._forced_wait() <= 0):
            self._forced_at = time.monotonic()
            self._flush_synchronously()

    def add_span(self, span: SpanEnded) -> None:
        if self._traces is not None and not self._bus.is_replaying:
            self._traces.add_span(span)

    def build_now(self) -> None:
        self._sources.attribution.catch_up()
        self._build()

    def report(self) -> None:
        if self._traces and (count := self._traces.sampled_out - self._reported_sampled_out):
            self._reported_sampled_out += count
            self._bus.publish(EventsSampled(count), "export")

    def close(self) -> None:
        self._closing.set()
        self._flush_requested.set()

    def join(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for join in (self._thread.join, *(sender.join for sender in self._senders.values())):
            join(max(deadline - time.monotonic(), 0))

    def _fullness(self) -> float:
        return max((sender.fullness for sender in self._senders.values()), default=0)

    def _request_ended(self, record: Record) -> None:
        if self._traces is not None and record.outcome and not self._bus.is_replaying:
            self._traces.request_ended(record)
        self._samples += 1
        if self._batch_is_full():
            self._flush_requested.set()

    def _run(self) -> None:
        while not self._closing.is_set():
            due_in = self._flushed_at + self._config.export_interval - time.monotonic()
            if self._flush_requested.wait(max(due_in, 0) if self._in_background else None):
                self._closing.wait(self._forced_wait())
                self._forced_at = time.monotonic()
            elif not self._interval_is_over():
                continue
            # Spans are the costliest work, and the CPU must go to usage and history first.
            while self._sources.is_behind() and not self._closing.wait(FORCED_FLUSH_GAP_S):
                pass
            self._flush_requested.clear()
            if not self._closing.is_set():
                self._build()
                for sender in self._senders.values():
                    sender.send_soon()
        self._build()
        self._events.close()
        for sender in self._senders.values():
            sender.close()

    def _flush_synchronously(self) -> None:
        self._build()
        for sender in self._senders.values():
            sender.send_now()

    def _build(self) -> None:
        with self._building:
            self._samples, self._flushed_at = 0, time.monotonic()
            events, self._earlier = self._earlier, []
            while more := self._events.take():
                events += more
            for build in (self._build_traces, self._build_logs, self._build_metrics):
                try:
                    build(events)
                except Exception as error:
                    self._bus.errors.note("otlp", error)

    def _build_traces(self, events: list[Event]) -> None:
        if self._traces is not None:
            self._traces.write(self._application.plan(events) if self._application else None)
            if (sender := self._senders.get("traces")) is not None:
                sender.add(self._traces.take_spans())

    def _build_logs(self, events: list[Event]) -> None:
        if self._logs is not None:
            self._senders["logs"].add(self._logs.record(events))
        elif events and "logs" in self._sources.destinations:
            self._sources.send_to_app(None, ForApp(logs=events))

    def _build_metrics(self, events: list[Event]) -> None:
        if self._closing.is_set():
            self._sources.attribution.catch_up()
        if self._app_readings is not None:
            readings = self._app_readings.take(self._sources.collect())
            self._sources.send_to_app(None, ForApp(metrics=readings))
        elif "metrics" in self._senders:
            snapshot = to_otlp(self._sources.collect(), self._resource, self._started_ns)
            self._senders["metrics"].add([snapshot])

    def _batch_is_full(self) -> bool:
        return 0 < self._config.max_batch_size <= self._samples

    def _interval_is_over(self) -> bool:
        return time.monotonic() - self._flushed_at >= self._config.export_interval

    def _forced_wait(self) -> float:
        return max(self._forced_at + FORCED_FLUSH_GAP_S - time.monotonic(), 0)

    def _count_loss(self, consumer: str, count: int) -> None:
        self._bus.count_loss(consumer, "state", count)
