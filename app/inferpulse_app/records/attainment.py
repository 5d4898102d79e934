"""How many of some requests met their targets, by tenant."""

import math
from collections import Counter

from inferpulse_app.records.schema import Attainment, Misses, Timeline

MAX_TENANTS = 1000
_MAX_CAUSES = 32


class AttainmentBuilder:
    def __init__(self) -> None:
        # The requests that met them are counted under `None`, and the others by cause.
        self._by_tenant: dict[str | None, Counter[str | None]] = {}
        self._first, self._last = math.inf, -math.inf

    def add(self, timeline: Timeline) -> None:
        if (at := timeline.received_at) is not None:
            self._first = min(self._first, at)
            self._last = max(self._last, at + (timeline.duration_s or 0))
        if timeline.met_targets is None:
            return
        has_room = timeline.tenant in self._by_tenant or len(self._by_tenant) < MAX_TENANTS
        counts = self._by_tenant.setdefault(timeline.tenant if has_room else "other", Counter())
        cause = None if timeline.met_targets else timeline.miss_cause or "unknown"
        counts[cause if not cause or cause in counts or len(counts) < _MAX_CAUSES else "other"] += 1

    def build(self) -> list[Attainment]:
        """The tenant with the most misses first."""
        rows, seconds = [], self._last - self._first
        for tenant, counts in self._by_tenant.items():
            met, total = counts[None], counts.total()
            misses = [Misses(cause, count) for cause, count in counts.most_common() if cause]
            goodput = met / seconds if seconds > 0 else None
            rows.append(Attainment(tenant, met, total - met, met / total, goodput, misses))
        return sorted(rows, key=lambda row: -row.missed)
