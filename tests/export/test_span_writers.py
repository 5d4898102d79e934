import importlib

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from inferpulse.export.otlp import sender, span_writers
from inferpulse.export.otlp.attributes import flatten
from inferpulse.export.otlp.request_spans import PlannedSpan
from inferpulse.export.otlp.span_export import for_encoded_spans
from tests.support.waiting import free_port

DATA = flatten({"a": "é", "b": 0.0, "c": -1, "d": False, "e": ["x"], "f": [], "g": {"h": [2**70]}})
PLANNED = [
    PlannedSpan("request", 1, 9, DATA, [("custom.shapes", DATA, 2)], "exception"),
    PlannedSpan("decode", 3, 8, {}, [("first_token_produced", {}, 3)]),
]


def caller(flags, remote=True):
    state = trace.TraceState([("vendor", "1"), ("other", "2")])
    return trace.SpanContext(7, 5, remote, trace.TraceFlags(flags), state)


def without_random_ids(spans, parent):
    by_name = {span.name: span for span in spans}
    if spans:
        assert by_name["decode"].parent_span_id == by_name["request"].span_id
        assert len({span.span_id for span in spans}) == 2
        assert len({span.trace_id for span in spans}) == 1
        by_name["decode"].parent_span_id = b""
    for span in spans:
        span.span_id, span.trace_id = b"", span.trace_id if parent else b""
    return by_name


@pytest.mark.parametrize("parent", [None, caller(1), caller(1, remote=False), caller(0)])
def test_spans_that_skip_the_sdk_are_the_ones_that_it_would_have_made(parent):
    provider, made = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(made))
    span_writers.record_with(provider.get_tracer("test"), PLANNED, parent)
    groups = encode_spans(made.get_finished_spans()).resource_spans
    official = [span for group in groups for span in group.scope_spans[0].spans]
    ours = [Span.FromString(span) for span in span_writers.encode(PLANNED, parent)]
    assert without_random_ids(ours, parent) == without_random_ids(official, parent)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_private_name_in_the_official_exporter_is_still_there(protocol):
    """If this fails, spans still arrive, but through the SDK and at a higher cost."""
    module = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{protocol}.trace_exporter")
    exporter = module.OTLPSpanExporter(f"http://127.0.0.1:{free_port()}")
    assert for_encoded_spans(exporter, Resource({})) is not None
    exporter.shutdown()


def test_a_limit_in_the_standard_variables_still_applies(collector, serve, monkeypatch):
    monkeypatch.setenv("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "20")
    node = serve(export=collector.export())
    assert (
        len(collector.trace_of(node.post())["request"].attributes["inferpulse.explanation"]) == 20
    )


@pytest.mark.parametrize("collector", ["http", "grpc"], indirect=True)
@pytest.mark.parametrize("takes_encoded", [True, False])
def test_spans_arrive_whether_or_not_the_exporter_takes_them_encoded(
    collector, serve, monkeypatch, takes_encoded
):
    if not takes_encoded:
        monkeypatch.setattr(sender, "for_encoded_spans", lambda exporter, resource: None)
    encoded, encode = [], span_writers.encode
    monkeypatch.setattr(span_writers, "encode", lambda *a: encoded.append(a) or encode(*a))
    spans = collector.trace_of(serve(export=collector.export(service_name="llm")).post())
    assert spans["decode"].resource["service.name"] == "llm"
    assert bool(encoded) == takes_encoded
