"""Lets the official span exporters also send spans that are already encoded.

They have no public way to take those. Where a release lacks the private one that is used here,
`for_encoded_spans` says so, and every span goes through the SDK.
"""

from collections.abc import Callable
from typing import Any

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import INVALID_SPAN_CONTEXT

from inferpulse.export.otlp.attributes import SCOPE
from inferpulse.version import __version__

SpanBatch = list[ReadableSpan | bytes]


def for_encoded_spans(exporter: Any, resource: Resource) -> Callable[[SpanBatch], bool] | None:
    """A function that sends a batch, and returns whether it was accepted."""
    # Encoded with the rest, this leaves our resource and scope in the request, to be filled.
    stand_in = ReadableSpan(
        "",
        INVALID_SPAN_CONTEXT,
        resource=resource,
        instrumentation_scope=InstrumentationScope(SCOPE, __version__),
    )

    def build(batch: SpanBatch) -> Any:
        request = encode_spans([stand_in, *(s for s in batch if not isinstance(s, bytes))])
        scopes = request.resource_spans[0].scope_spans
        spans = scopes[0].spans
        del spans[0]
        for span in batch:
            if isinstance(span, bytes):
                spans.add().MergeFromString(span)
        if not spans:
            del scopes[0]
        return request

    if hasattr(exporter, "_translate_data"):  # gRPC
        exporter._translate_data = build
        return lambda batch: exporter.export(batch).name == "SUCCESS"
    if (post := getattr(getattr(exporter, "_client", None), "export", None)) is not None:  # HTTP
        return lambda batch: bool(post(build(batch).SerializeToString()).success)
    return None
