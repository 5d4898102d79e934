"""Feeds the providers that the app has set up with what the companion sends for them."""

import queue
import threading
from collections.abc import Collection
from functools import partial
from typing import Any

from opentelemetry.metrics import CallbackOptions, Observation

from inferpulse.common.internal_errors import InternalErrors
from inferpulse.common.otel.attributes import SCOPE
from inferpulse.common.otel.destinations import app_provider
from inferpulse.common.otel.recording import SpanWriter, label_attributes, write_logs
from inferpulse.schema.messages import ForApp
from inferpulse.schema.series import Labels, Metric
from inferpulse.schema.telemetry import Readings, Signal
from inferpulse.version import __version__

# Each is one flush. Only a provider that blocks lets them wait.
MAX_WAITING = 16


class AppProviders:
    """They are the app's code, so they run on a thread of their own."""

    def __init__(self, signals: Collection[Signal], errors: InternalErrors) -> None:
        self._providers = providers = {signal: app_provider(signal) for signal in signals}
        self._errors = errors
        if "traces" in providers:
            self._spans = SpanWriter(providers["traces"].get_tracer(SCOPE, __version__))
        if "logs" in providers:
            self._logger = providers["logs"].get_logger(SCOPE, __version__)
        if "metrics" in providers:
            self._meter = _Meter(providers["metrics"].get_meter(SCOPE, __version__))
        # A number asks for the last flush, within so many seconds.
        self._waiting: queue.SimpleQueue[ForApp | float] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="inferpulse-providers", daemon=True)
        self._thread.start()

    def take(self, message: ForApp) -> None:
        if self._waiting.qsize() < MAX_WAITING:
            self._waiting.put(message)
        else:
            self._errors.note("app_provider", TimeoutError())

    def close(self, timeout: float) -> None:
        """Blocks. Uvicorn ends by raising SIGTERM again, so their own exit handlers never run."""
        self._waiting.put(timeout)
        self._thread.join(timeout)

    def _run(self) -> None:
        while isinstance(message := self._waiting.get(), ForApp):
            try:
                for planned in message.traces:
                    self._spans.write(planned)
                if message.logs:
                    write_logs(self._logger, message.logs)
                if message.metrics is not None:
                    self._meter.record(message.metrics)
            except Exception as error:
                self._errors.note("app_provider", error)
        for provider in self._providers.values():
            try:
                if (flush := getattr(provider, "force_flush", None)) is not None:
                    flush(int(message * 1000))
            except Exception as error:
                self._errors.note("app_provider", error)


class _Meter:
    def __init__(self, meter: Any) -> None:
        self._meter = meter
        self._instruments: dict[str, Any] = {}
        self._latest: dict[str, list[tuple[Labels, float]]] = {}

    def record(self, readings: Readings) -> None:
        self._latest = {metric.name: values for metric, values in readings}
        for metric, values in readings:
            if values and metric.name not in self._instruments:
                self._instruments[metric.name] = self._create(metric)
            for labels, value in values if metric.kind == "histogram" else ():
                self._instruments[metric.name].record(value, label_attributes(metric, labels))

    def _create(self, metric: Metric) -> Any:
        meter, about = self._meter, {"unit": metric.unit, "description": metric.help}
        if metric.kind == "histogram":
            bounds = metric.bounds
            return meter.create_histogram(
                metric.name, explicit_bucket_boundaries_advisory=bounds, **about
            )
        create = {
            "counter": meter.create_observable_counter,
            "updown": meter.create_observable_up_down_counter,
            "gauge": meter.create_observable_gauge,
        }[metric.kind]
        return create(metric.name, [partial(self._observe, metric)], **about)

    def _observe(self, metric: Metric, options: CallbackOptions) -> list[Observation]:
        values = self._latest.get(metric.name, ())
        return [Observation(value, label_attributes(metric, labels)) for labels, value in values]
