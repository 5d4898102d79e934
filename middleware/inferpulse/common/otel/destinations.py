"""Where each OTLP signal goes, from our settings and the standard `OTEL_*` variables."""

import os
import sys
from typing import Any

from inferpulse.config.export import ExportConfig, Protocol, guess_protocol
from inferpulse.schema.telemetry import Destination, Signal

SIGNALS: tuple[Signal, ...] = ("traces", "metrics", "logs")
_PROVIDER_GETTERS = {
    "traces": ("opentelemetry.trace", "get_tracer_provider"),
    "metrics": ("opentelemetry.metrics", "get_meter_provider"),
    "logs": ("opentelemetry._logs", "get_logger_provider"),
}


def find_destinations(config: ExportConfig) -> dict[Signal, Destination]:
    return {signal: where for signal in SIGNALS if (where := find_destination(config, signal))}


def find_destination(config: ExportConfig, signal: Signal) -> Destination | None:
    if (
        _variable("OTEL_SDK_DISABLED") == "true"
        or _variable(f"OTEL_{signal.upper()}_EXPORTER") == "none"
    ):
        return None
    provider = app_provider(signal)
    if config.endpoint is not None:
        # The app's spans can go to the endpoint too, unless a vendor's provider takes no processor.
        is_for_app = signal == "traces" and hasattr(provider, "add_span_processor")
        suffix = f"/v1/{signal}" if config.protocol == "http" else ""
        return Destination(signal, config.protocol, config.endpoint + suffix, is_for_app)
    # The app's provider has read the same variables, so exporting as well would double everything.
    if provider is not None:
        return Destination(signal, None, None, True)
    if not (endpoint := _otlp_variable(signal, "ENDPOINT")):
        return None
    named = config.protocol or _otlp_variable(signal, "PROTOCOL")[:4]
    protocol: Protocol = (
        "grpc" if named == "grpc" else "http" if named == "http" else guess_protocol(endpoint)
    )
    return Destination(signal, protocol, None, False)


def app_provider(signal: Signal) -> Any:
    """Without importing OpenTelemetry: an app that has not, has no provider."""
    module, getter = _PROVIDER_GETTERS[signal]
    get = getattr(sys.modules.get(module), getter, None)
    if get is None and signal == "logs":
        get = getattr(sys.modules.get("opentelemetry.logs"), getter, None)
    provider = None if get is None else get()
    kind = type(provider)
    is_placeholder = kind.__name__.lstrip("_").startswith(("Proxy", "NoOp"))
    return None if is_placeholder or kind.__module__.startswith("inferpulse.") else provider


def _otlp_variable(signal: Signal, name: str) -> str:
    own = _variable(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}")
    return own or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
