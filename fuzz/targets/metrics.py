"""An app's metrics, rewritten as OpenMetrics: each sample is kept, exactly once."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Summary, generate_latest

from fuzz.targets import take_header, with_header
from inferpulse.companion.export.prometheus.openmetrics import to_openmetrics

MAX_INPUT_BYTES = 2048


def seeds() -> Iterator[bytes]:
    for kind in (Counter, Gauge, Histogram, Summary):
        registry = CollectorRegistry()
        kind("app:x", 'A "help"\\\n', ["model"], registry=registry).labels('a"\\\n}')
        Gauge("app:x_created_at", "", registry=registry)
        yield with_header(generate_latest(registry))
    # A family of creation times that comes before its own.
    yield with_header(b"# TYPE x_created gauge\nx_created 1\n# TYPE x_total counter\nx_total 2\n")


def check(data: bytes) -> None:
    text = take_header(data)[1]
    if (rewritten := to_openmetrics(text)) is not None:
        assert _samples(rewritten) == _samples(text), rewritten


def _samples(text: bytes) -> list[bytes]:
    return sorted(line for line in text.split(b"\n") if line and not line.startswith(b"#"))
