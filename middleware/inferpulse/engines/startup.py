"""The events of an engine's start-up, which is over before any middleware exists.

They are kept with their times, and handed to the API server when it attaches.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from inferpulse.common.diagnosis import diagnose
from inferpulse.engines.engine import Engine

# (kind, data, Unix time)
StartupEvent = tuple[str, dict[str, Any], float]
# Under `inferpulse serve`: a file that exists until the node has served. Any of its processes may
# be the one that serves.
STARTING_VARIABLE = "_INFERPULSE_STARTING"


def note_serving() -> bool:
    """Returns whether the node was starting until now."""
    try:
        Path(os.environ.pop(STARTING_VARIABLE)).unlink()
    except (KeyError, OSError):
        return False
    return True


def report_startup(engine: Engine, events: list[StartupEvent]) -> None:
    for kind, data, unix_time in events:
        engine.report(kind, at=time.monotonic() - (time.time() - unix_time), **data)


class StartupLog:
    def __init__(self, make_engine: Callable[[], Engine]) -> None:
        """After a failure no middleware will ever exist, so this process writes the incident,
        through the engine that `make_engine` gives."""
        self.events: list[StartupEvent] = []
        self._make_engine = make_engine
        self._failed = False
        self._began_at = 0.0
        self._backend: str | None = None

    def keep(self, kind: str, **data: Any) -> None:
        self.events.append((kind, data, time.time()))

    def backend_started(self, backend: str) -> None:
        self._began_at, self._backend = time.monotonic(), backend
        self.keep("backend_initialization_started", backend=backend)

    def backend_completed(self, weight_bytes: int | None) -> None:
        self.keep("resource_allocation_completed", resource="weights", size_bytes=weight_bytes)
        duration = time.monotonic() - self._began_at
        self.keep("backend_initialization_completed", backend=self._backend, duration_s=duration)

    def cache_started(self, *_: Any, **__: Any) -> None:
        self._began_at = time.monotonic()
        self.keep("kv_cache_initialization_started")

    def cache_completed(
        self, size_bytes: int | None, blocks: int, block_size: int, capacity_tokens: int | None
    ) -> None:
        self.keep("resource_allocation_completed", resource="kv_cache", size_bytes=size_bytes)
        self.keep(
            "kv_cache_initialization_completed",
            blocks=blocks,
            block_size_tokens=block_size,
            capacity_tokens=capacity_tokens,
            duration_s=time.monotonic() - self._began_at,
        )

    def fail(self, error: Exception, allocation: str | None) -> None:
        """`allocation` is `weights` or `kv_cache`, if one was being made. The first call counts."""
        if self._failed:
            return
        self._failed = True
        found = diagnose(error)
        failure = {"cause": found.cause, "error_type": found.error_type}
        if found.cause == "out_of_memory" and allocation is not None:
            size = found.requested_bytes
            self.keep("resource_allocation_failed", resource=allocation, size_bytes=size, **failure)
        if allocation == "kv_cache":
            self.keep("kv_cache_initialization_failed", **failure)
        engine = self._make_engine()
        report_startup(engine, self.events)
        engine.failed_to_start(found)
