"""Live request, engine, node and GPU events for LLM inference servers."""

import importlib
from typing import TYPE_CHECKING

from inferpulse.version import __version__

if TYPE_CHECKING:
    from inferpulse import engines, testing, training, transformers
    from inferpulse.config import Config, ConfigError, ExportConfig
    from inferpulse.pulse import Pulse
    from inferpulse.schema.event import Event
    from inferpulse.server.http.instrument import instrument
    from inferpulse.server.http.middleware import Middleware
    from inferpulse.server.requests.handle import Request, current_request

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
# Each is loaded on first use, so that a command or the companion need not load the server.
_MODULE_OF = {
    **dict.fromkeys(("Config", "ConfigError", "ExportConfig"), "config"),
    **dict.fromkeys(("Request", "current_request"), "server.requests.handle"),
    "Event": "schema.event",
    "Middleware": "server.http.middleware",
    "Pulse": "pulse",
    "instrument": "server.http.instrument",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULE_OF.get(name, name)}")
    globals()[name] = found = getattr(module, name) if name in _MODULE_OF else module
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
