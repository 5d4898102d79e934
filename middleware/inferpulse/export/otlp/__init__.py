"""Traces, metrics and logs over OTLP. OpenTelemetry is imported only if they have a destination."""

from inferpulse.export.exporter import Exporter, ExportSources
from inferpulse.export.otlp.destinations import find_destinations


def open_otlp(sources: ExportSources) -> Exporter | None:
    if not (destinations := find_destinations(sources.config.export)):
        return None
    from inferpulse.export.otlp.exporter import OtlpExporter

    return OtlpExporter(sources, destinations)
