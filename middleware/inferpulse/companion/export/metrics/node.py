"""Metrics that are read from the node's state when someone asks."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

from inferpulse.companion.store.incident_summary import CAUSES
from inferpulse.schema.codes import Condition, Delivery, Status
from inferpulse.schema.series import Labels, Metric, Series, known
from inferpulse.schema.status import OUTCOME_REASONS, NodeStatus, RequestTotals


def _gauge(name: str, meaning: str, *labels: str) -> Metric:
    return Metric(f"inferpulse.{name}", "gauge", "", meaning, labels)


def _counter(name: str, meaning: str, *labels: str) -> Metric:
    return Metric(f"inferpulse.{name}", "counter", "", meaning, labels)


REQUESTS = _counter("requests", "Requests that have ended.", "outcome", "reason")
RECEIVED = _counter("requests_received", "Requests received: the outcomes plus those in flight.")
IN_FLIGHT = _gauge("requests_in_flight", "Requests received that have no outcome yet.")
QUEUED = _gauge("requests_queued", "Requests waiting in each queue.", "queue")
WAITING = _gauge("requests_waiting", "Requests waiting in all queues. Route by this.")
RUNNING = _gauge("engine_running_sequences", "Sequences in the engine's batch.")
KV_USAGE = _gauge("kv_cache_usage_ratio", "Share of the KV cache in use.")
PROMPT_CACHE = _counter("prompt_cache_lookups", "Prompts by how much was reused.", "result")
PREEMPTIONS = _counter("preemptions", "Times that a running sequence lost its KV blocks.")
EVICTIONS = _counter("kv_cache_evicted_blocks", "Cached blocks evicted. Needs scheduler hooks.")
STATUS = _gauge("node_status", "1 for the node's status, 0 for the others.", "status")
CONDITION = _gauge("node_condition", "1 while the condition holds.", "condition")
WORKERS = _gauge("workers", "The node's worker processes, `working` and `hung`.", "state")
HEADROOM = _gauge("capacity_headroom_ratio", "The capacity figure: the share still free.")
LOAD = _gauge(
    "capacity_load_ratio", "Recent traffic over the most that would stay on target. Scale by this."
)
FREE = _gauge("capacity_free", "Free requests, batch slots, KV tokens and sessions.", "resource")
RESERVED = _gauge("admission_reserved_slots", "Slots that are kept free for higher priorities.")
PREDICTION_ERROR = _gauge(
    "ttft_prediction_error_ratio", "Median relative error of the last 200 `predicted_ttft_s`."
)
EVENTS = _counter("events", "Events published.")
COALESCED = _counter("events_coalesced", "Progress updates superseded before being published.")
DROPPED = _counter("events_dropped", "Events that a reader lost, or that were limited.", "class")
ERRORS = _counter("internal_errors", "Errors in inferpulse or in a subscriber.", "site")
EXPORTER_UP = _gauge("exporter_up", "1 if the exporter's last attempt worked.", "exporter")
LAST_INCIDENT = Metric(
    "inferpulse.last_incident_timestamp",
    "gauge",
    "s",
    "Unix time of the newest incident in `state_dir`, an earlier run's too.",
    ("cause",),
)


def last_incident_times(listed: Iterable[Mapping[str, Any]]) -> Series:
    """A fault that ends the process is seldom scraped, so the next process tells of it."""
    newest: dict[Labels, float] = {}
    for entry in listed:
        cause, time = entry["cause"], entry["time"]
        if cause in CAUSES.values() and isinstance(time, int | float):
            newest[cause,] = max(time, newest.get((cause,), time))
    return Series(LAST_INCIDENT, newest)


def exporters_up(working: dict[str, bool]) -> Series:
    return known(EXPORTER_UP, {(name,): int(works) for name, works in working.items()})


def count_requests(totals: RequestTotals) -> list[Series]:
    """Each series exists from the start: `increase()` cannot see what a new one is born with."""
    ended: dict[Labels, float] = {ending: totals.ended.get(ending, 0) for ending in OUTCOME_REASONS}
    return [Series(REQUESTS, ended), known(RECEIVED, {(): totals.received})]


def collect_node(
    status: NodeStatus, cache: Mapping[str, int | None], events: Mapping[str, Any]
) -> list[Series]:
    health, capacity, load = status.health, status.capacity, status.load
    admission, hung = status.admission, [worker.hung for worker in status.workers]
    lookups = {"hit": "hits", "partial": "partial_hits", "miss": "misses", "error": "errors"}
    return [
        known(IN_FLIGHT, {(): status.totals.in_flight}),
        known(QUEUED, {("admission",): capacity.queued, ("engine",): load.waiting}),
        known(WAITING, {(): capacity.queued + (load.waiting or 0)}),
        known(RUNNING, {(): load.running}),
        known(KV_USAGE, {(): load.kv_usage}),
        known(PROMPT_CACHE, {(result,): cache[key] for result, key in lookups.items()}),
        known(PREEMPTIONS, {(): cache["preemptions"]}),
        known(EVICTIONS, {(): cache["evicted_blocks"]}),
        known(STATUS, {(name,): int(name == health.status) for name in get_args(Status)}),
        known(CONDITION, {(name,): int(name in health.reasons) for name in get_args(Condition)}),
        known(WORKERS, {("working",): hung.count(False), ("hung",): hung.count(True)}),
        known(HEADROOM, {(): capacity.headroom}),
        known(
            FREE,
            {
                ("requests",): capacity.free_requests,
                ("batch_slots",): capacity.free_batch_slots,
                ("kv_tokens",): capacity.free_kv_tokens,
                ("sessions",): capacity.free_sessions,
            },
        ),
        known(RESERVED, {(): admission["reserved_slots"]}),
        known(PREDICTION_ERROR, {(): admission["prediction_error_ratio"]}),
        known(EVENTS, {(): events["published"]}),
        known(COALESCED, {(): events["coalesced"]}),
        known(DROPPED, {(name,): events["dropped"].get(name, 0) for name in get_args(Delivery)}),
        known(ERRORS, {(site,): count for site, count in events["internal_errors"].items()}),
    ]
