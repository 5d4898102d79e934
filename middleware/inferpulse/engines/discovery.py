"""Finds the installed adapters, and the one that fits an app."""

import asyncio
from collections.abc import Callable
from importlib import metadata
from typing import Any

from inferpulse.common.notices import Notices
from inferpulse.engines.adapter import Adapter
from inferpulse.engines.engine import Engine

ENTRY_POINT_GROUP = "inferpulse.engines"


async def attach_adapter(
    app: Any, engine: Engine, notices: Notices, given: Callable[[Engine], Adapter] | None
) -> Adapter | None:
    """The `given` one, or else the first by name that attaches. One that raises is a warning, and
    the next is tried."""

    def warn(name: str, step: str, error: Exception) -> None:
        message = (
            f"the engine adapter {name!r} raised {type(error).__name__} {step}; it is not used"
        )
        notices.warn(f"adapter:{name}", message, "engine")

    candidates = [("detached", given)] if given else await asyncio.to_thread(_load_adapters, warn)
    for name, adapter_class in candidates:
        try:
            adapter = adapter_class(engine)
            if await adapter.attach(app):
                return adapter
        except Exception as error:
            engine.set_hooks(None)
            engine.hook_failed(error)
            warn(name, "while attaching", error)
    return None


def _load_adapters(warn: Callable[[str, str, Exception], None]) -> list[tuple[str, Any]]:
    loaded = []
    for entry in sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda e: e.name):
        try:
            loaded.append((entry.name, entry.load()))
        except Exception as error:
            warn(entry.name, f"on importing {entry.value}", error)
    return loaded
