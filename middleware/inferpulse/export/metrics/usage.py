"""Metrics of lost time, of the step log, and of each tenant's use."""

from collections import defaultdict
from typing import get_args

from inferpulse.export.metrics.series import Labels, Metric, Series, known
from inferpulse.requests.costs import Cause
from inferpulse.steps.attribution import Attribution
from inferpulse.steps.usage import TenantUsage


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
REQUESTS = _by_tenant("requests", "", "Requests that have ended.", "outcome")
TOKENS = _by_tenant("tokens", "", "Input, output and cached tokens of ended requests.", "type")
GPU_TIME = _by_tenant("gpu_time", "s", "The tenant's share of the engine's busy time.")
ENERGY = _by_tenant("energy", "J", "The tenant's share of the GPUs' measured energy.")
TENANT_LOST_TIME = _by_tenant("lost_time", "s", "The delays of its ended requests.", "cause")
CAUSED_TIME = _by_tenant("delayed_others", "s", "The delays of ended requests that name it.")


def collect_usage(attribution: Attribution) -> list[Series]:
    rows, steps = attribution.usage.rows().values(), attribution.ranks.describe()
    lost: dict[Labels, float] = {(cause,): 0.0 for cause in get_args(Cause)}
    by_tenant: dict[Metric, dict[Labels, float]] = {
        metric: defaultdict(float)
        for metric in (REQUESTS, TOKENS, GPU_TIME, ENERGY, TENANT_LOST_TIME, CAUSED_TIME)
    }
    has_tenants = any(row.label for row in rows)
    for row in rows:
        for cause, seconds in row.lost_s.copy().items():
            lost[cause,] += seconds
        for metric, labels, value in _points(row) if has_tenants else ():
            if value is not None:
                by_tenant[metric][row.label, *labels] += value
    return [
        Series(LOST_TIME, lost),
        known(BUSY_TIME, {(): attribution.busy_s}),
        known(IDLE_ENERGY, {(): attribution.idle_joules}),
        known(MODEL_ERROR, {(): steps["model_error_ratio"]}),
        known(LOG_LOSSES, {(): steps["losses"]}),
        *(Series(metric, dict(points)) for metric, points in by_tenant.items()),
    ]


def _points(row: TenantUsage) -> list[tuple[Metric, Labels, float | None]]:
    outcomes = {"completed": 0, **dict(row.outcomes)}
    return [
        *((REQUESTS, (outcome,), count) for outcome, count in outcomes.items()),
        (TOKENS, ("input",), row.input_tokens),
        (TOKENS, ("output",), row.output_tokens),
        (TOKENS, ("cached",), row.cached_tokens),
        (GPU_TIME, (), row.gpu_seconds),
        (ENERGY, (), row.energy_joules),
        *((TENANT_LOST_TIME, (cause,), s) for cause, s in row.lost_s.copy().items()),
        (CAUSED_TIME, (), row.delayed_others_s),
    ]
