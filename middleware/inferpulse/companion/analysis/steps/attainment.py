"""How many recent requests met their targets."""

from collections import Counter, deque
from typing import Any

WINDOW_S = 300.0
_BUCKET_S = 10.0

# By `met`, `missed`, `tokens` and `missed:CAUSE`, for each tenant's label.
RecentCounts = dict[str, dict[str, int]]


class RecentAttainment:
    """One thread at a time adds to it. `counts` is safe to call on any other."""

    def __init__(self) -> None:
        self._buckets: deque[tuple[float, Counter[tuple[str, str]]]] = deque()

    def add(self, now: float, tenant: str, what: str, count: int = 1) -> None:
        buckets = self._buckets
        if not buckets or now - buckets[-1][0] >= _BUCKET_S:
            buckets.append((now, Counter()))
            while now - buckets[0][0] > WINDOW_S:
                buckets.popleft()
        buckets[-1][1][tenant, what] += count

    def counts(self, now: float, window_s: float) -> RecentCounts:
        found: RecentCounts = {}
        for began, bucket in self._buckets.copy():
            for (tenant, what), count in dict(bucket).items() if now - began <= window_s else ():
                own = found.setdefault(tenant, {})
                own[what] = own.get(what, 0) + count
        return found


def describe_attainment(counts: RecentCounts, uptime_s: float) -> dict[str, Any]:
    """`targets` in `/pulse/state`."""
    seconds = max(min(uptime_s, WINDOW_S), 1.0)
    total = sum(map(Counter, counts.values()), Counter[str]())
    tenants = [
        {"tenant": tenant, **_figures(Counter(own), seconds)}
        for tenant, own in sorted(counts.items())
        if tenant
    ]
    return {"window_s": seconds, **_figures(total, seconds), "tenants": tenants}


def _figures(counts: Counter[str], seconds: float) -> dict[str, Any]:
    met, judged = counts["met"], counts["met"] + counts["missed"]
    causes = ((name.partition(":")[2], count) for name, count in counts.most_common())
    return {
        "met": met,
        "missed": counts["missed"],
        "attainment_ratio": met / judged if judged else None,
        "goodput_requests_per_s": met / seconds if judged else None,
        "goodput_tokens_per_s": counts["tokens"] / seconds if counts["tokens"] else None,
        "misses": [{"cause": cause, "requests": count} for cause, count in causes if cause],
    }
