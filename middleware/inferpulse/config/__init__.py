"""Every setting, and how its value is parsed."""

from inferpulse.config.base import ConfigError
from inferpulse.config.export import ExportConfig
from inferpulse.config.main import Config, unknown_variables

__all__ = ["Config", "ConfigError", "ExportConfig", "unknown_variables"]
