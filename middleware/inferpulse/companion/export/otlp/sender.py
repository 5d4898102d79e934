"""Sends one signal through the official exporter: never gives up, and never grows."""

import importlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from inferpulse.companion.events.exporter_health import ExporterHealth
from inferpulse.config.export import ExportConfig
from inferpulse.schema.telemetry import Destination

MAX_QUEUED = 8192
MAX_BATCH = 512
_EXPORTERS = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
    "logs": ("log_exporter", "OTLPLogExporter"),
}
# gRPC would back off for up to two minutes after a refused connection.
_RECONNECT = (("grpc.initial_reconnect_backoff_ms", 200), ("grpc.max_reconnect_backoff_ms", 2000))


class Sender:
    """Each has its own thread, so that a hung signal holds up neither the others nor the flush."""

    def __init__(
        self,
        destination: Destination,
        config: ExportConfig,
        health: ExporterHealth,
        on_loss: Callable[[str, int], None],
    ) -> None:
        self.name = f"otlp_{destination.signal}"
        self._destination = destination
        self._config = config
        self._health = health
        self._on_loss = on_loss
        # Metrics are cumulative, so the newest snapshot replaces an unsent one.
        self._newest_only = destination.signal == "metrics"
        self._queue: deque[Any] = deque()
        self._batch_size = MAX_BATCH
        self._exporter: Any = None
        self._queue_lock = threading.Lock()
        self._sending = threading.Lock()
        self._flush_requested = threading.Event()
        self._closing = False
        self._thread = threading.Thread(
            target=self._run, name=f"inferpulse-{self.name}", daemon=True
        )
        self._thread.start()

    @property
    def fullness(self) -> float:
        return len(self._queue) / MAX_QUEUED

    def add(self, items: Iterable[Any]) -> None:
        with self._queue_lock:
            if self._newest_only:
                self._queue.clear()
            self._queue.extend(items)
            lost = max(len(self._queue) - MAX_QUEUED, 0)
            for _ in range(lost):
                self._queue.popleft()
        if lost:
            self._on_loss(self.name, lost)

    def send_soon(self) -> None:
        self._flush_requested.set()

    def send_now(self) -> None:
        """Until the queue is empty or an export fails. What failed waits for the next flush."""
        with self._sending:
            while batch := self._take():
                if (problem := self._export(batch)) is None:
                    self._health.succeeded(self.name)
                    self._batch_size = min(self._batch_size * 4, MAX_BATCH)
                    continue
                self._health.failed(self.name, problem)
                # Smaller and at the back, so that a batch which is itself refused blocks nothing.
                self._batch_size = max(self._batch_size // 2, 1)
                if not (self._newest_only and self._queue):
                    self.add(batch)
                return

    def close(self) -> None:
        self._closing = True
        self._flush_requested.set()

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _run(self) -> None:
        closing = False
        while not closing:
            self._flush_requested.wait()
            self._flush_requested.clear()
            closing = self._closing
            self.send_now()
        if self._exporter is not None:
            self._exporter.shutdown()

    def _take(self) -> list[Any]:
        with self._queue_lock:
            return [self._queue.popleft() for _ in range(min(self._batch_size, len(self._queue)))]

    def _export(self, batch: list[Any]) -> str | None:
        try:
            self._exporter = self._exporter or self._make_exporter()
            result = self._exporter.export(batch[-1] if self._newest_only else batch)
            accepted = result.name == "SUCCESS"
        except Exception as error:
            return f"the exporter raised {type(error).__name__}"
        return None if accepted else "the collector did not accept an export"

    def _make_exporter(self) -> Any:
        signal, protocol, endpoint, _ = self._destination
        module, name = _EXPORTERS[signal]
        options: dict[str, Any] = {"endpoint": endpoint, "timeout": self._config.export_timeout}
        standard = {"OTEL_EXPORTER_OTLP_TIMEOUT", f"OTEL_EXPORTER_OTLP_{signal.upper()}_TIMEOUT"}
        if "export_timeout" not in self._config.model_fields_set and standard & os.environ.keys():
            del options["timeout"]
        if protocol == "grpc":
            options["channel_options"] = _RECONNECT
        exporters = importlib.import_module(
            f"opentelemetry.exporter.otlp.proto.{protocol}.{module}"
        )
        return getattr(exporters, name)(**options)
