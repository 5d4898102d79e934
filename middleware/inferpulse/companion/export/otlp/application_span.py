"""A server's `application` span: its settings, its start-up, later changes and engine steps.

A span is exported only when it ends, and a server runs for weeks. So a span is cut at each flush
that has something to say, and the next one continues in the same trace.
"""

import time

from inferpulse.common.otel.attributes import flatten, nanoseconds
from inferpulse.common.otel.recording import APPLICATION
from inferpulse.companion.analysis.steps.windows import StepWindow, StepWindows
from inferpulse.companion.events.bus import Bus
from inferpulse.config import Config
from inferpulse.config.base import SECRET_FIELDS
from inferpulse.schema.event import Event
from inferpulse.schema.telemetry import PlannedSpan, PlannedTrace

KINDS = frozenset(
    {
        "node_starting",
        "node_accepting_requests",
        "node_draining",
        "node_stopped",
        "backend_initialization_started",
        "backend_initialization_completed",
        "backend_initialization_failed",
        "backend_fallback_activated",
        "cpu_fallback_activated",
        "kv_cache_initialization_started",
        "kv_cache_initialization_completed",
        "resource_allocation_completed",
        "device_selected",
        "available_model_set_changed",
        "available_stage_set_changed",
    }
)
# Secrets, the digests of keys, and what may be a function.
_NOT_EXPORTED = (*SECRET_FIELDS, "tenants", "tenant_from")


class ApplicationSpan:
    def __init__(self, config: Config, bus: Bus, steps: StepWindows) -> None:
        self._bus = bus
        self._steps = steps
        hidden = dict.fromkeys(_NOT_EXPORTED, True)
        settings = config.model_dump(mode="json", exclude={**hidden, "export": {"endpoint"}})
        settings["tenant_from"] = "function" if callable(config.tenant_from) else config.tenant_from
        self._settings = flatten(settings, "inferpulse.config.")

    def plan(self, events: list[Event]) -> PlannedTrace | None:
        entries = [
            (e.kind, flatten(e.data), nanoseconds(e.time)) for e in events if e.kind in KINDS
        ]
        entries += map(self._describe, self._steps.take_closed())
        if not entries:
            return None
        times = [at for _, _, at in entries]
        settings, self._settings = self._settings, {}
        span = PlannedSpan(APPLICATION, min(times), max(*times, time.time_ns()), settings, entries)
        return PlannedTrace([span])

    def _describe(self, window: StepWindow) -> tuple[str, dict[str, object], int]:
        times = window.times
        aggregate = {
            "steps": window.steps,
            "avg_step_time_s": times and times.total_s / times.steps,
            "min_step_time_s": times and times.min_s,
            "max_step_time_s": times and times.max_s,
            "avg_running_sequences": window.mean_running,
        }
        return "engine_steps", flatten(aggregate), nanoseconds(self._bus.unix_time(window.ended_at))
