"""What `/pulse/state` serves: a worker's status, and what only the companion knows."""

import os
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from inferpulse.companion.analysis.steps.attainment import describe_attainment
from inferpulse.companion.store.history.output import describe_history
from inferpulse.schema.status import NodeStatus

if TYPE_CHECKING:
    from inferpulse.companion.companion import Companion


def describe_node(companion: "Companion", status: NodeStatus) -> dict[str, Any]:
    workers, hardware, attribution = companion.workers, companion.hardware, companion.attribution
    exporters = dict(companion.exporter_health.working)
    with companion.lock:
        state = status.as_state(companion.identity.name, companion.identity.id, companion.bus.now())
        statuses, host = [status, *workers.statuses()], hardware.host.last
        with_notices: list[Any] = [*statuses, companion.notices]
        state["node"].update(
            failed_checks=sorted({name for one in statuses for name in one.failed_checks}),
            warnings={k: text for one in with_notices for k, text in one.warnings.copy().items()},
            fallbacks={k: text for one in with_notices for k, text in one.fallbacks.copy().items()},
        )
        state["engine"]["cpu_fallback"] = companion.state.cpu_fallback
        load_watch = companion.planning.load_watch
        state["capacity"] = {**asdict(status.capacity), "load": load_watch.load}
        state["cache"].update(cache_counts(companion, status))
        return {
            **state,
            "targets": describe_attainment(attribution.recent_attainment(), status.uptime_s),
            "forecast": load_watch.describe(),
            "companion": {
                "placement": companion.placement,
                "pid": os.getpid(),
                "lost_facts": workers.lost_facts,
            },
            "steps": attribution.ranks.describe(),
            "devices": [device.describe() for device in hardware.gpus.devices],
            "energy_per_output_token_joules": hardware.energy_per_token,
            "host": {"memory_used_bytes": host.used_bytes, "memory_total_bytes": host.total_bytes},
            "incidents": list(reversed(companion.incidents.listed.values())),
            "history": describe_history(companion.config.history, exporters),
            "exporters": exporters,
            "events": {
                **event_counts(companion),
                "progress_interval_s": companion.config.progress_interval,
            },
        }


def cache_counts(companion: "Companion", status: NodeStatus) -> dict[str, int | None]:
    reports = any(worker.context.engine.reports_requests for worker in companion.workers.all())
    return companion.state.known_cache_counts(
        sees_scheduler=status.engine.hooks == "scheduler",
        sees_engine=reports or status.has_reported_load,
    )


def event_counts(companion: "Companion") -> dict[str, Any]:
    errors = companion.workers.errors() + companion.errors.counts
    return {**companion.bus_monitor.snapshot(), "internal_errors": dict(errors)}
