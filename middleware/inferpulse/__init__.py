"""Live request, engine, node and GPU events for LLM inference servers."""

from inferpulse import engines, testing, training, transformers
from inferpulse.config import Config, ConfigError, ExportConfig
from inferpulse.pulse import Pulse
from inferpulse.schema.event import Event
from inferpulse.server.http.instrument import instrument
from inferpulse.server.http.middleware import Middleware
from inferpulse.server.requests.handle import Request, current_request
from inferpulse.version import __version__

__all__ = [
    "Config",
    "ConfigError",
    "Event",
    "ExportConfig",
    "Middleware",
    "Pulse",
    "Request",
    "__version__",
    "current_request",
    "engines",
    "instrument",
    "testing",
    "training",
    "transformers",
]
