"""Where telemetry goes, and how often."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, model_validator

from inferpulse.config import fields
from inferpulse.config.base import Settings
from inferpulse.parsing import values

Protocol = Literal["grpc", "http"]
AttributeValue = str | bool | int | float
# Sockets and threads take no infinite timeout, so `none` is the longest duration.
_ExportTimeout = Annotated[
    float, fields.with_none_as(float(values.MAX_DURATION_S), values.parse_positive_duration)
]


def _parse_endpoint(value: object) -> str:
    text = str(value).strip().rstrip("/")
    text = text if "://" in text else f"http://{text}"
    try:
        url = urlsplit(text)
        valid = url.scheme.lower() in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"[\s?#]", text):
        raise ValueError("an address such as http://collector:4318")
    # People paste one signal's URL as often as the base.
    return re.sub(r"/v1/(traces|metrics|logs)$", "", text)


def _parse_protocol(value: object) -> str:
    return values.one_of("grpc", "http")(str(value).lower().removesuffix("/protobuf"))


def _parse_attributes(value: object) -> dict[str, AttributeValue]:
    pairs = values.parse_pairs(value)
    if not all(isinstance(k, str) and isinstance(v, AttributeValue) for k, v in pairs.items()):
        raise ValueError("names with text, number or boolean values, such as region=eu,tier=1")
    return pairs


def guess_protocol(endpoint: str | None) -> Protocol:
    return "grpc" if re.search(r":4317(/|$)", endpoint or "") else "http"


class _FrozenDict(dict[str, AttributeValue]):
    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("ExportConfig is immutable: use with_resource_attributes().")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return _FrozenDict, (dict(self),)


class ExportConfig(Settings):
    """Immutable: each `with_*` returns a changed copy. Variables are `INFERPULSE_<FIELD>`."""

    endpoint: Annotated[str | None, fields.optional(_parse_endpoint)] = Field(
        default=None,
        description="An OTLP collector's address. Unset, the `OTEL_*` variables decide.",
    )
    protocol: Annotated[Protocol | None, fields.optional(_parse_protocol)] = Field(
        default=None, description="`grpc` or `http`. Unset, gRPC for port 4317, else HTTP."
    )
    console: fields.Switch = Field(
        default=True,
        description="With no endpoint, print a line on stdout for each interval with a change.",
    )
    export_interval: fields.PositiveDuration = Field(
        default=10.0, description="Time between flushes."
    )
    export_timeout: _ExportTimeout = Field(
        default=5.0, description="Longest time for one export, and for the flush at exit."
    )
    max_batch_size: fields.Count = Field(
        default=100,
        description="This many finished requests or logged training values force a flush, at "
        "most once a second; 0 turns that off.",
    )
    async_export: fields.Switch = Field(
        default=True,
        description="Off, a flush runs on the caller's thread, but never on a running event loop.",
    )
    service_name: Annotated[str | None, fields.optional(lambda name: name)] = Field(
        default=None, description="`service.name`. Unset, `OTEL_SERVICE_NAME`, else `inferpulse`."
    )
    resource_attributes: Annotated[
        dict[str, AttributeValue], BeforeValidator(_parse_attributes)
    ] = Field(default={}, description="Further resource attributes, such as `region=eu,tier=gold`.")
    sample_ratio: Annotated[float, BeforeValidator(values.parse_ratio)] = Field(
        default=1.0, description="Share of ordinary requests that are traced."
    )
    slow_threshold: fields.Deadline = Field(
        default=30.0, description="A request this long is traced whatever the sampling."
    )
    steps_per_report: Annotated[int, BeforeValidator(values.whole_number(1))] = Field(
        default=1000, description="Engine steps in each aggregate on the application span."
    )

    @model_validator(mode="after")
    def _fill_in(self) -> Self:
        """Through `vars`, so that a builder still sees these as not chosen."""
        own = vars(self)
        own["resource_attributes"] = _FrozenDict(self.resource_attributes)
        if self.protocol is None and self.endpoint is not None:
            standard = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "").strip().lower()[:4]
            own["protocol"] = (
                standard if standard in ("grpc", "http") else guess_protocol(self.endpoint)
            )
        milliseconds = os.environ.get("OTEL_METRIC_EXPORT_INTERVAL", "").strip()
        if "export_interval" not in self.model_fields_set and re.fullmatch(
            r"[1-9][0-9]{0,9}", milliseconds
        ):
            own["export_interval"] = int(milliseconds) / 1000
        return self

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        """An endpoint's address can hold a password."""
        for name, value in super().__repr_args__():
            yield name, re.sub(r"//.*@", "//***@", value) if name == "endpoint" and value else value

    def with_endpoint(self, endpoint: str | None) -> Self:
        return self._with(endpoint=endpoint)

    def with_protocol(self, protocol: str | None) -> Self:
        return self._with(protocol=protocol)

    def with_console(self, console: bool) -> Self:
        return self._with(console=console)

    def with_export_interval(self, export_interval: float | str) -> Self:
        return self._with(export_interval=export_interval)

    def with_export_timeout(self, export_timeout: float | str) -> Self:
        return self._with(export_timeout=export_timeout)

    def with_max_batch_size(self, max_batch_size: int) -> Self:
        return self._with(max_batch_size=max_batch_size)

    def with_async_export(self, async_export: bool) -> Self:
        return self._with(async_export=async_export)

    def with_service_name(self, service_name: str | None) -> Self:
        return self._with(service_name=service_name)

    def with_resource_attributes(self, resource_attributes: Mapping[str, AttributeValue]) -> Self:
        return self._with(resource_attributes=resource_attributes)

    def with_sample_ratio(self, sample_ratio: float) -> Self:
        return self._with(sample_ratio=sample_ratio)

    def with_slow_threshold(self, slow_threshold: float | str | None) -> Self:
        return self._with(slow_threshold=slow_threshold)

    def with_steps_per_report(self, steps_per_report: int) -> Self:
        return self._with(steps_per_report=steps_per_report)

    def _with(self, **change: Any) -> Self:
        chosen = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**{**chosen, **change})
