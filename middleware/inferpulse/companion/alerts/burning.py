"""The warning `targets_burning`: far more requests miss their targets than an objective allows."""

import re
from collections import Counter
from collections.abc import Callable

from inferpulse.common.notices import Notices
from inferpulse.companion.analysis.steps.attainment import WINDOW_S, RecentCounts
from inferpulse.companion.restorable import Restorable

KEY = "targets_burning"
# 14.4 times what an objective of 99% allows, as in the rule for Prometheus.
BURNING = 0.144
SHORT_WINDOW_S = 60.0
# In the long window and in the short one. Fewer may be chance.
_LEAST_MISSES = 10, 3
_NAMED_TENANTS = 3


class BurnWatch(Restorable):
    """It judges the node, and each tenant that has a label, since a small one would be hidden."""

    SAVED = ("_burning",)

    def __init__(self, notices: Notices, counts_in: Callable[[float], RecentCounts]) -> None:
        self._notices = notices
        self._counts_in = counts_in
        # By tenant, and under `None` for the node.
        self._burning: dict[str | None, Counter[str]] = {}

    def tick(self) -> None:
        long, short = (_with_total(self._counts_in(span)) for span in (WINDOW_S, SHORT_WINDOW_S))
        self._burning = {
            who: counts
            for who, counts in long.items()
            if _is_burning(counts, short.get(who, Counter()), was=who in self._burning)
        }
        if self._burning:
            self._notices.warn(KEY, self._describe(), "node")
        else:
            self._notices.clear(KEY, "node")

    def _describe(self) -> str:
        worst = sorted(self._burning, key=lambda who: -self._burning[who]["missed"])
        named = [who for who in worst if who or len(worst) == 1][:_NAMED_TENANTS]
        parts = (_describe_misses(who, self._burning[who]) for who in named)
        return f"targets are being missed: in {WINDOW_S / 60:g} minutes, {'; '.join(parts)}"


def _with_total(counts: RecentCounts) -> dict[str | None, Counter[str]]:
    by_tenant = {tenant: Counter(own) for tenant, own in counts.items()}
    total = sum(by_tenant.values(), Counter[str]())
    return {None: total, **{tenant: own for tenant, own in by_tenant.items() if tenant}}


def _is_burning(long: Counter[str], short: Counter[str], *, was: bool) -> bool:
    if was:  # a minute with no request does not show that it is over
        return _missed_share(short if short["met"] + short["missed"] else long) > BURNING / 2
    windows = zip((long, short), _LEAST_MISSES, strict=True)
    return all(one["missed"] >= least and _missed_share(one) > BURNING for one, least in windows)


def _missed_share(counts: Counter[str]) -> float:
    return counts["missed"] / max(counts["met"] + counts["missed"], 1)


def _describe_misses(tenant: str | None, counts: Counter[str]) -> str:
    # A client may choose its tenant's name, and a chat tool would act on `<!channel>` or a link.
    whose = "" if tenant is None else " of " + re.sub(r"[^\w-]", "_", tenant)
    text = f"{counts['missed']} of {counts['met'] + counts['missed']} requests{whose} missed"
    causes = (name.removeprefix("missed:") for name, _ in counts.most_common() if ":" in name)
    return f"{text}, most often for {cause}" if (cause := next(causes, None)) else text
