"""What a job reports through: its runtime, its stack of open spans, and its series."""

import os
from dataclasses import dataclass
from typing import Any

from inferpulse.companion.export.console import gpu_fields
from inferpulse.companion.export.exporter import Summary
from inferpulse.pulse import Pulse
from inferpulse.schema.devices import visible_devices
from inferpulse.schema.payload import Payload
from inferpulse.schema.series import Metric, Series, known

ITERATIONS = Metric(
    "inferpulse.training.iterations",
    "counter",
    "",
    "Training iterations done, resumed ones included.",
)
VALUES = Metric(
    "inferpulse.training.value",
    "gauge",
    "",
    "The last of each value that was logged.",
    ("loop", "name"),
)


@dataclass(eq=False)
class OpenSpan:
    name: str
    # As it was at the start, so that a step of the clock cannot put the end before that.
    unix_offset: float
    # OpenTelemetry's, when there is somewhere to send it.
    exported: Any = None


class Telemetry:
    def __init__(self, pulse: Pulse, *, reports: bool) -> None:
        """A rank that does not report still watches its GPU and records its OOMs."""
        from inferpulse.companion.session import Session

        self.runtime = pulse._get_runtime()
        self.iterations = 0
        self.last_values: dict[tuple[str, ...], float] = {}
        self._pulse = pulse
        self._reports = reports
        self._open: list[OpenSpan] = []
        if (device := _own_device()) is not None:
            pulse.engine.set_devices(device)
        self.runtime.start_job()
        session = self.runtime.link.thread_companion()
        assert isinstance(session, Session)
        self._companion = session.companion
        self._companion.start_job(self.runtime.open_telemetry(), self._collect, self._summarize)

    def begin(self, name: str, at: float | None = None, **attributes: Any) -> OpenSpan:
        span, tracing = OpenSpan(name, self._companion.bus.unix_offset), self.runtime.tracing
        if self._reports and tracing is not None:
            from opentelemetry import trace

            from inferpulse.common.otel.attributes import flatten

            parent = trace.set_span_in_context(self._open[-1].exported) if self._open else None
            tracer, start = tracing.tracer, self._nanoseconds(span, at)
            span.exported = tracer.start_span(
                name, parent, attributes=flatten(attributes), start_time=start
            )
        self._open.append(span)
        return span

    def end(self, span: OpenSpan, error: BaseException | None = None) -> None:
        """Also ends what was left open inside it."""
        if isinstance(error, Exception):
            self.runtime.failures.job_raised(error)
        while span in self._open:
            inner = self._open.pop()
            if (exported := inner.exported) is not None:
                if isinstance(error, Exception):
                    from opentelemetry.trace import StatusCode

                    exported.set_attribute("error.type", type(error).__name__)
                    exported.set_status(StatusCode.ERROR)
                exported.end(self._nanoseconds(inner, None))

    def emit(self, payload: Payload, *span_names: str) -> None:
        """On the innermost open span with one of these names. From any thread."""
        event = self._companion.bus.publish(payload, "training") if self._reports else None
        target = next(
            (span for span in reversed(list(self._open)) if span.name in span_names), None
        )
        if event is not None and target is not None and target.exported is not None:
            from inferpulse.common.otel.attributes import flatten, nanoseconds

            target.exported.add_event(event.kind, flatten(event.data), nanoseconds(event.time))

    def add_samples(self, count: int) -> None:
        self._companion.exporters.add_samples(count if self._reports else 0)

    def close(self) -> None:
        timeout = self.runtime.config.export.export_timeout
        self.runtime.stop_background()
        self.runtime.flush(timeout)
        self._pulse._close_runtime(self.runtime, 0.5)

    def _collect(self) -> list[Series]:
        if not self._reports:
            return []
        return [known(ITERATIONS, {(): self.iterations}), known(VALUES, dict(self.last_values))]

    def _summarize(self) -> Summary:
        if not self._reports:
            return Summary({}, {})
        values = {
            name if loop == "training" else f"{loop}.{name}": value
            for (loop, name), value in dict(self.last_values).items()
        }
        devices = [device.describe() for device in self._companion.hardware.gpus.devices]
        readings = {**values, **gpu_fields({"devices": devices})}
        return Summary({"iterations": self.iterations}, readings)

    def _nanoseconds(self, span: OpenSpan, at: float | None) -> int:
        return int(
            (span.unix_offset + (self.runtime.clock.monotonic() if at is None else at)) * 1e9
        )


def _own_device() -> tuple[str, ...] | None:
    """Under a launcher, each process has the one GPU that its local rank names."""
    local_rank = os.environ.get("LOCAL_RANK", "").strip()
    if not local_rank.isdecimal():
        return None
    visible = visible_devices()
    if visible is None:
        return (local_rank,)
    return visible[int(local_rank) :][:1] or visible
