"""OpenTelemetry's data as it travels between the server and the companion."""

from typing import Any, Literal, NamedTuple

import msgspec

from inferpulse.schema.series import Labels, Metric

Signal = Literal["traces", "metrics", "logs"]
# A metric's values, or a histogram's single samples.
Readings = list[tuple[Metric, list[tuple[Labels, int | float]]]]


class Destination(NamedTuple):
    signal: Signal
    # Set if the companion exports it.
    protocol: Literal["grpc", "http"] | None
    # `None` leaves the address to the official exporter, which reads the variables.
    endpoint: str | None
    # It goes through a provider that the app has set up.
    is_for_app: bool


class SpanId(msgspec.Struct, array_like=True, gc=False):
    """A span's context."""

    trace_id: bytes
    span_id: bytes
    is_remote: bool
    flags: int
    state: list[tuple[str, str]]


class PlannedSpan(msgspec.Struct, gc=False):
    """Times are Unix nanoseconds."""

    name: str
    start: int
    end: int
    attributes: dict[str, Any]
    events: list[tuple[str, dict[str, Any], int]]
    error: str | None = None


class PlannedTrace(msgspec.Struct, gc=False):
    """Spans that a tracer has yet to make. The first is the parent of the others."""

    spans: list[PlannedSpan]
    parent: SpanId | None = None
