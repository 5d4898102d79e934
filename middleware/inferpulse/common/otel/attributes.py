"""Our values in OpenTelemetry's terms."""

import socket
from collections.abc import Mapping
from typing import Any

import msgspec
from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from inferpulse.config.export import ExportConfig

SCOPE = "inferpulse"


def nanoseconds(unix_time: float) -> int:
    return int(unix_time * 1e9)


def flatten(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """An attribute cannot be null or nested, so unknowns are left out and keys are joined."""
    flat: dict[str, Any] = {}
    for name, value in data.items():
        if value is None:
            continue
        if type(value) is str:
            flat[prefix + name] = value
        elif isinstance(value, float):
            flat[prefix + name] = float(value)
        elif isinstance(value, int):
            flat[prefix + name] = value if -(2**63) <= value < 2**63 else str(value)
        elif isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{name}."))
        elif isinstance(value, list | tuple) and not all(isinstance(item, str) for item in value):
            flat[prefix + name] = msgspec.json.encode(value).decode()
        else:
            flat[prefix + name] = value
    return flat


def build_resource(config: ExportConfig, instance: str, pid: int) -> Resource:
    defaults: dict[str, Any] = {
        "service.name": SCOPE,
        "service.instance.id": instance,
        "host.name": socket.gethostname(),
        "process.pid": pid,
    }
    named = {"service.name": config.service_name} if config.service_name else {}
    from_variables = OTELResourceDetector().detect().attributes
    return Resource.create({**defaults, **from_variables, **config.resource_attributes, **named})
