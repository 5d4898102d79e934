"""Traces, metrics and logs over OTLP. OpenTelemetry is imported only if they have a destination."""

from inferpulse.companion.export.exporter import Exporter, ExportSources


def open_otlp(sources: ExportSources) -> Exporter | None:
    if not sources.destinations:
        return None
    from inferpulse.companion.export.otlp.exporter import OtlpExporter

    return OtlpExporter(sources)
