"""Metrics of lost time, of the step log, and of each tenant's use."""

from collections import defaultdict
from typing import get_args

from inferpulse.companion.analysis.requests.targets import MISS_CAUSES
from inferpulse.companion.analysis.steps.attribution import Attribution
from inferpulse.companion.analysis.steps.usage import TenantUsage
from inferpulse.schema.codes import DelayCause
from inferpulse.schema.series import Labels, Metric, Series, known


def _by_tenant(name: str, unit: str, meaning: str, *labels: str) -> Metric:
    labels = ("tenant", *labels)
    return Metric(f"inferpulse.tenant_{name}", "counter", unit, meaning, labels, is_private=True)


LOST_TIME = Metric(
    "inferpulse.lost_time", "counter", "s", "The delays of ended requests.", ("cause",)
)
BUSY_TIME = Metric(
    "inferpulse.engine_busy_time", "counter", "s", "Time in logged steps, summed over ranks."
)
IDLE_ENERGY = Metric(
    "inferpulse.idle_energy", "counter", "J", "The GPUs' energy that no request is charged for."
)
MODEL_ERROR = Metric(
    "inferpulse.step_model_error",
    "gauge",
    "1",
    "Mean relative error of the step-time model, in the rank where it is largest.",
)
LOG_LOSSES = Metric(
    "inferpulse.step_log_losses", "counter", "", "Times that part of the step log was lost."
)
JUDGED = Metric(
    "inferpulse.target_requests",
    "counter",
    "",
    "Ended requests that had a target, `met` or `missed`. The rate of `met` is the goodput.",
    ("result",),
)
MISSES = Metric(
    "inferpulse.target_misses", "counter", "", "Misses, by their largest delay.", ("cause",)
)
GOOD_TOKENS = Metric(
    "inferpulse.goodput_tokens", "counter", "", "Output tokens of requests that met their targets."
)
UNCOUNTED = Metric(
    "inferpulse.uncounted_requests",
    "counter",
    "",
    "Ended requests whose input or output tokens are not known. Rejected ones are left out.",
)
CACHE_TOKENS = Metric(
    "inferpulse.prefix_cache_tokens",
    "counter",
    "",
    "Prompt tokens of ended requests: `reused`, `new`, `evicted`, `changed` or `other`.",
    ("result",),
)
CACHE_TIME = Metric(
    "inferpulse.prefix_cache_miss_time",
    "counter",
    "s",
    "The time that it took to compute those that were not reused.",
    ("result",),
)
TENANT_CACHE_TOKENS = _by_tenant(
    "prefix_cache_tokens", "", "Its prompt tokens, by the same results.", "result"
)
TENANT_CACHE_TIME = _by_tenant(
    "prefix_cache_miss_time", "s", "The time to compute its own.", "result"
)
PUSHED_OUT = _by_tenant(
    "pushed_out_tokens", "", "Tokens that were computed again because it had evicted them."
)
TENANT_UNCOUNTED = _by_tenant("uncounted_requests", "", "Its requests whose tokens are not known.")
TENANT_JUDGED = _by_tenant("target_requests", "", "Its ended requests that had a target.", "result")
TENANT_MISSES = _by_tenant("target_misses", "", "Its misses, by their largest delay.", "cause")
TENANT_GOOD_TOKENS = _by_tenant("goodput_tokens", "", "Its output tokens that met their targets.")
REQUESTS = _by_tenant("requests", "", "Requests that have ended.", "outcome")
TOKENS = _by_tenant("tokens", "", "Input, output and cached tokens of ended requests.", "type")
GPU_TIME = _by_tenant("gpu_time", "s", "The tenant's share of the engine's busy time.")
ENERGY = _by_tenant("energy", "J", "The tenant's share of the GPUs' measured energy.")
TENANT_LOST_TIME = _by_tenant("lost_time", "s", "The delays of its ended requests.", "cause")
CAUSED_TIME = _by_tenant("delayed_others", "s", "The delays of ended requests that name it.")


# Those that the node as a whole has too.
_OF_NODE = {
    TENANT_LOST_TIME: LOST_TIME,
    TENANT_JUDGED: JUDGED,
    TENANT_MISSES: MISSES,
    TENANT_GOOD_TOKENS: GOOD_TOKENS,
    TENANT_UNCOUNTED: UNCOUNTED,
    TENANT_CACHE_TOKENS: CACHE_TOKENS,
    TENANT_CACHE_TIME: CACHE_TIME,
}
_ALL = (*_OF_NODE.values(), REQUESTS, TOKENS, GPU_TIME, ENERGY, CAUSED_TIME, PUSHED_OUT, *_OF_NODE)


def collect_usage(attribution: Attribution, *, has_targets: bool) -> list[Series]:
    """The node's counters exist from the start: `increase()` cannot see a new one's first value."""
    rows, steps = attribution.usage.rows().values(), attribution.ranks.describe()
    points: dict[Metric, dict[Labels, float]] = {metric: defaultdict(float) for metric in _ALL}
    points[LOST_TIME].update({(cause,): 0 for cause in get_args(DelayCause)})
    points[UNCOUNTED][()] = 0
    if has_targets:
        points[JUDGED].update({("met",): 0, ("missed",): 0})
        points[MISSES].update({(cause,): 0 for cause in MISS_CAUSES})
    has_tenants = any(row.label for row in rows)
    for row in rows:
        for metric, labels, value in _points(row):
            if value is not None and has_tenants:
                points[metric][row.label, *labels] += value
            if value is not None and metric in _OF_NODE:
                points[_OF_NODE[metric]][labels] += value
    return [
        known(BUSY_TIME, {(): attribution.ranks.busy_s}),
        known(IDLE_ENERGY, {(): attribution.idle_joules}),
        known(MODEL_ERROR, {(): steps["model_error_ratio"]}),
        known(LOG_LOSSES, {(): steps["losses"]}),
        *(Series(metric, dict(values)) for metric, values in points.items()),
    ]


def _points(row: TenantUsage) -> list[tuple[Metric, Labels, float | None]]:
    outcomes = {"completed": 0, **dict(row.outcomes)}
    judged = {"met": row.met_targets, "missed": row.missed_targets}
    return [
        *((TENANT_JUDGED, (name,), n) for name, n in judged.items() if any(judged.values())),
        *((TENANT_MISSES, (cause,), count) for cause, count in dict(row.misses).items()),
        (TENANT_GOOD_TOKENS, (), row.good_tokens),
        *((REQUESTS, (outcome,), count) for outcome, count in outcomes.items()),
        (TOKENS, ("input",), row.input_tokens),
        (TOKENS, ("output",), row.output_tokens),
        (TOKENS, ("cached",), row.cached_tokens),
        (TENANT_UNCOUNTED, (), row.uncounted_requests),
        (GPU_TIME, (), row.gpu_seconds),
        (ENERGY, (), row.energy_joules),
        *((TENANT_LOST_TIME, (cause,), s) for cause, s in row.lost_s.copy().items()),
        (CAUSED_TIME, (), row.delayed_others_s),
        *((TENANT_CACHE_TOKENS, (name,), n) for name, n in dict(row.cache_tokens).items()),
        *((TENANT_CACHE_TIME, (name,), s) for name, s in row.cache_s.copy().items()),
        (PUSHED_OUT, (), row.pushed_out_tokens if row.cache_tokens else None),
    ]
