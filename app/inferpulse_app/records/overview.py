"""The part of a summary that says where the time went, cut to the length of a page."""

from msgspec import Struct

from inferpulse.schema.summary import Culprit, Loss, Summary, TenantLoss
from inferpulse_app.records.schema import Attainment, Misses


class Cause(Loss):
    cause: str


class Overview(Struct):
    """Each list has its largest first."""

    requests: int
    duration_s: float
    lost_s: float
    causes: list[Cause]
    culprits: list[Culprit]
    tenants: list[TenantLoss]
    advice: str | None
    targets: list[Attainment]
    sampled: bool


def overview_of(summary: Summary, limit: int) -> Overview | None:
    """`None` if no request says what it lost."""
    if not summary.explained:
        return None
    seconds = (summary.last_at or 0) - (summary.first_at or 0)
    targets = [
        Attainment(
            *(row.tenant, row.met, row.missed, row.met / (row.met + row.missed)),
            row.met / seconds if seconds > 0 else None,
            [Misses(cause, count) for cause, count in row.misses.items()],
        )
        for row in summary.targets
        if row.met or row.missed
    ]
    return Overview(
        summary.explained,
        summary.duration_s,
        sum(one.seconds for one in summary.causes),
        [Cause(one.cause, seconds=one.seconds, requests=one.requests) for one in summary.causes],
        summary.culprits[:limit],
        summary.tenants[:limit],
        summary.advice,
        targets,
        summary.sampled,
    )
