"""What an incident is called, and one sentence on it."""

from typing import Any

from inferpulse.schema.devices import FRONT_END_EXITED
from inferpulse.schema.event import Event

# By trigger, most telling first: an OOM explains the death that follows it.
CAUSES = {
    "out_of_memory_condition": "out_of_memory",
    "device_lost": "device_lost",
    "device_unavailable": "device_needs_reset",
    "compute_failure": "device_context_lost",
    "fatal_native_failure": "engine_dead",
    "backend_initialization_failed": "startup_failed",
    "node_unavailable": "engine_stalled",
    "node_degraded": "streams_stalled",
}
UNCLEAN_STOP = "unclean_stop"
# After one of these a process ends, or is killed because its liveness probe fails.
FATAL_KINDS = (
    *("device_lost", "device_unavailable", "compute_failure"),
    *("fatal_native_failure", "backend_initialization_failed"),
)
_POOLS = {"device": "GPU memory", "kv_cache": "memory for the KV cache", "host": "host memory"}


def primary_trigger(triggers: list[Event]) -> Event:
    return min(triggers, key=lambda event: list(CAUSES).index(event.kind))


def summarize(triggers: list[Event], requests: int) -> str:
    lead, kinds = primary_trigger(triggers), {event.kind for event in triggers}
    sentence = _describe(lead)
    if lead.kind != "fatal_native_failure" and "fatal_native_failure" in kinds:
        sentence += ", and the engine died"
    if lead.kind != "backend_initialization_failed" and "backend_initialization_failed" in kinds:
        sentence += ", and start-up failed"
    if "backend_initialization_failed" in kinds:
        return f"{sentence}."
    if triggers[-1].time - triggers[0].time >= 1:
        spread = f"{triggers[-1].time - triggers[0].time:.0f} s"
        return f"{sentence}; {_in_flight(requests)} at its faults, which span {spread}."
    return f"{sentence}; {_in_flight(requests)}."


def summarize_unclean_stop(pids: list[int], requests: int | None) -> str:
    """A kill, a crash and a loss of power all look the same afterwards."""
    who = f"Process{'es' if len(pids) > 1 else ''} {', '.join(map(str, pids))}"
    what = "what was in flight is not known"
    if requests is not None:
        what = f"{_in_flight(requests)} when last seen"
    return f"{who} ended without stopping, as after a kill or a crash; {what}."


def is_fatal(triggers: object, *, since: float) -> bool:
    """Whether the triggers of a saved incident explain a process's end after that time."""
    return any(
        isinstance(one, dict) and one.get("kind") in FATAL_KINDS and one.get("time", 0) >= since
        for one in (triggers if isinstance(triggers, list) else ())
    )


def format_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def _in_flight(requests: int) -> str:
    return f"{requests} request{' was' if requests == 1 else 's were'} in flight"


def _describe(event: Event) -> str:
    data, cause = event.data, CAUSES[event.kind]
    xid = f" (Xid {data['xid']})" if data.get("xid") else ""
    error = f" with {data['error_type']}" if data.get("error_type") else " of an unknown cause"
    if cause == "out_of_memory":
        sentence = f"Ran out of {_POOLS.get(data['pool'], 'memory')}"
        if data["requested_bytes"]:
            sentence += f" asking for {format_bytes(data['requested_bytes'])}"
        if data["used_bytes"] is not None and data["total_bytes"]:
            used, total = format_bytes(data["used_bytes"]), format_bytes(data["total_bytes"])
            sentence += f" with {used} of {total} in use"
        return sentence + _holders(data)
    if cause == "device_context_lost":
        sentence = f"The GPU context was lost{error if data['error_type'] else ''}"
        first = data["first_failed_request"]
        return f"{sentence}, and request {first} was the first to fail" if first else sentence
    if cause == "engine_dead" and data.get("error_type") == FRONT_END_EXITED:
        return "The engine's front end died"
    return {
        "device_lost": f"{data.get('device')} fell off the bus{xid}",
        "device_needs_reset": f"{data.get('device')} needs a reset{xid}",
        "engine_dead": f"The engine died{error}",
        "startup_failed": f"Start-up failed{error if data.get('error_type') else ''}",
        "engine_stalled": "The engine had work and stopped taking steps",
        "streams_stalled": "Every open stream stopped advancing",
    }[cause]


def _holders(data: dict[str, Any]) -> str:
    if data["own_bytes"] is None or data["neighbour_bytes"] is None:
        return ""
    own = f"this node held {format_bytes(data['own_bytes'])}"
    if not data["neighbour_bytes"]:
        return f" ({own} and no neighbour held any)"
    pid = f", most of all pid {data['neighbour_pid']}" if data["neighbour_pid"] else ""
    return f" ({own} and neighbours {format_bytes(data['neighbour_bytes'])}{pid})"
