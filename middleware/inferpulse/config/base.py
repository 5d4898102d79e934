"""The base of our settings classes: arguments, then `INFERPULSE_*`, with errors in plain words."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from inferpulse.parsing.environment import PREFIX, read_environment
from inferpulse.parsing.values import unquote
from inferpulse.schema.catalogue import suggest

# Never shown or exported. An endpoint's address can hold a password.
SECRET_FIELDS = ("admin_token", "metrics_token", "tenant_secret", "alert_url", "endpoint")


class ConfigError(ValueError):
    """A setting has a bad value or an unknown name."""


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
        value = "" if field in SECRET_FIELDS else f" {problem['input']!r:.80}"
        expected = f"expected {reason}" if problem["type"] == "value_error" else reason
        return f"Bad value{value} for {name}: {expected}."
