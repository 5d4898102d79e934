"""The base of our settings classes: arguments, then `INFERPULSE_*`, with errors in plain words."""

import os
import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from inferpulse.config.parsers import unquote
from inferpulse.schema.catalogue import suggest

PREFIX = "INFERPULSE_"
_SECRET_FIELDS = ("admin_token", "metrics_token", "tenant_secret", "endpoint")
# For a Service called inferpulse or inferpulse-anything, Kubernetes sets variables in every pod.
# Some of their names are settings, such as INFERPULSE_AGENT_PORT=tcp://10.0.0.7:9000.
_LINK_NAME = re.compile(r"(\w+_)?(service_host|service_port\w*|port_\d+_\w+)")
_LINK_VALUE = re.compile(r"(tcp|udp|sctp)://\S+:\d+")


class ConfigError(ValueError):
    """A setting has a bad value or an unknown name."""


def read_environment() -> dict[str, str]:
    """The `INFERPULSE_*` variables that hold a value, by field name. A service link is not one."""
    found = {
        name.strip().lower().removeprefix(PREFIX.lower()): unquote(value)
        for name, value in os.environ.items()
        if name.strip().upper().startswith(PREFIX) and unquote(value)
    }
    return {name: value for name, value in found.items() if not _is_service_link(name, value)}


def _is_service_link(name: str, value: str) -> bool:
    is_address = name.endswith("port") and _LINK_VALUE.fullmatch(value)
    return bool(is_address or _LINK_NAME.fullmatch(name))


class Settings(BaseSettings):
    model_config = SettingsConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    def __init__(self, **values: Any) -> None:
        cleaned = {k: unquote(v) if isinstance(v, str) else v for k, v in values.items()}
        given: dict[str, Any] = {name: value for name, value in cleaned.items() if value != ""}
        try:
            super().__init__(**given)
        except ValidationError as error:
            problems = [self._describe(problem, given) for problem in error.errors()]
            raise ConfigError(" ".join(problems)) from None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # The stock environment source wants lists as JSON and keeps quotes.
        found = {k: v for k, v in read_environment().items() if k in cls.model_fields}
        return init_settings, InitSettingsSource(settings_cls, found)

    @classmethod
    def _describe(cls, problem: Mapping[str, Any], given: Mapping[str, Any]) -> str:
        reason = str(problem.get("ctx", {}).get("error", problem["msg"]))
        if not problem["loc"] or isinstance(problem.get("ctx", {}).get("error"), ConfigError):
            return reason
        field = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            return f"Unknown setting {field!r}.{suggest(field, cls.model_fields)}"
        name = field if field in given else f"{PREFIX}{field.upper()} ({field})"
        value = "" if field in _SECRET_FIELDS else f" {problem['input']!r:.80}"
        expected = f"expected {reason}" if problem["type"] == "value_error" else reason
        return f"Bad value{value} for {name}: {expected}."
