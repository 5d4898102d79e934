"""Apps for a process of their own, since OpenTelemetry's global providers can be set only once."""

import os

from fastapi import BackgroundTasks, Request
from opentelemetry import logs, metrics, trace
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import inferpulse
from tests.support.frames import COMPLETION
from tests.support.scripted_app import create_app

tracer = trace.get_tracer("the app")


def set_up_providers():
    resource = Resource.create({"service.name": "the app's"})
    tracers, loggers = TracerProvider(resource=resource), LoggerProvider(resource)
    tracers.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    loggers.add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter()))
    trace.set_tracer_provider(tracers)
    logs.set_logger_provider(loggers)
    metrics.set_meter_provider(
        MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())], resource)
    )


def fail(text):
    raise ValueError(text)


def app():
    """Takes the steps in SET_UP, in order."""
    app = create_app()

    @app.post("/own/v1/chat/completions")
    async def chat(request: Request, tasks: BackgroundTasks):
        if text := (await request.json()).get("fail_later"):
            tasks.add_task(fail, text)
        with tracer.start_as_current_span("retrieval"):
            return COMPLETION

    steps = {
        "providers": set_up_providers,
        "otel": lambda: FastAPIInstrumentor.instrument_app(app, exclude_spans=["send", "receive"]),
        "inferpulse": lambda: inferpulse.instrument(app),
    }
    for step in os.environ["SET_UP"].split():
        steps[step]()
    return app
