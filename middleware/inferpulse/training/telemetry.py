"""A job's tie to the pipeline: its runtime, its stack of open spans, and its series."""

import os
from dataclasses import dataclass
from typing import Any

from inferpulse.devices.nvidia.selection import DeviceSelection, parse_visible
from inferpulse.events.payload import Payload
from inferpulse.export.console import Fields, gpu_fields
from inferpulse.export.metrics.series import Metric, Series, known
from inferpulse.pulse import Pulse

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
    # OpenTelemetry's, when there is somewhere to send it.
    exported: Any = None


class Telemetry:
    def __init__(self, pulse: Pulse, *, reports: bool) -> None:
        """A rank that does not report still watches its GPU and records its OOMs."""
        self.runtime = pulse._get_runtime()
        self.iterations = 0
        self.last_values: dict[tuple[str, ...], float] = {}
        self._pulse = pulse
        self._reports = reports
        self._open: list[OpenSpan] = []
        self.runtime.hardware.assigned = _own_device()
        self.runtime.start_job(self._collect, self._describe)

    def begin(self, name: str, at: float | None = None, **attributes: Any) -> OpenSpan:
        span, otlp = OpenSpan(name), self.runtime.exports.otlp
        if self._reports and otlp is not None and otlp.traces is not None:
            from opentelemetry import trace

            from inferpulse.export.otlp.attributes import flatten

            parent = trace.set_span_in_context(self._open[-1].exported) if self._open else None
            tracer, start = otlp.traces.tracer, self._nanoseconds(at)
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
            if (exported := self._open.pop().exported) is not None:
                if isinstance(error, Exception):
                    from opentelemetry.trace import StatusCode

                    exported.set_attribute("error.type", type(error).__name__)
                    exported.set_status(StatusCode.ERROR)
                exported.end(self._nanoseconds(None))

    def emit(self, payload: Payload, *span_names: str) -> None:
        """On the innermost open span with one of these names. From any thread."""
        event = self.runtime.bus.publish(payload, "training") if self._reports else None
        home = next((span for span in reversed(list(self._open)) if span.name in span_names), None)
        if event is not None and home is not None and home.exported is not None:
            from inferpulse.export.otlp.attributes import flatten, nanoseconds

            home.exported.add_event(event.kind, flatten(event.data), nanoseconds(event.time))

    def add_samples(self, count: int) -> None:
        if (otlp := self.runtime.exports.otlp) is not None:
            otlp.add_samples(count if self._reports else 0)

    def close(self) -> None:
        timeout = self.runtime.config.export.export_timeout
        self.runtime.stop()
        self.runtime.flush(timeout)
        self._pulse._retire(self.runtime, 0.5)

    def _collect(self) -> list[Series]:
        if not self._reports:
            return []
        return [known(ITERATIONS, {(): self.iterations}), known(VALUES, dict(self.last_values))]

    def _describe(self) -> tuple[Fields, Fields]:
        if not self._reports:
            return {}, {}
        values = {
            name if loop == "training" else f"{loop}.{name}": value
            for (loop, name), value in dict(self.last_values).items()
        }
        return {"iterations": self.iterations}, {**values, **gpu_fields(self.runtime.snapshot())}

    def _nanoseconds(self, at: float | None) -> int:
        return int(
            self.runtime.bus.unix_time(self.runtime.clock.monotonic() if at is None else at) * 1e9
        )


def _own_device() -> DeviceSelection | None:
    """Under a launcher, each process has the one GPU that its local rank names."""
    local_rank = os.environ.get("LOCAL_RANK", "").strip()
    if not local_rank.isdecimal():
        return None
    visible = parse_visible(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if visible is None:
        return DeviceSelection((local_rank,))
    return DeviceSelection(visible[int(local_rank) :][:1] or visible)
