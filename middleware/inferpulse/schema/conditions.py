"""The condition table, and the pure function from a set of conditions to the node's health."""

from collections.abc import Collection
from typing import NamedTuple

from inferpulse.schema.codes import Condition, Status


class Rule(NamedTuple):
    status: Status
    live: bool = True
    # Only certain faults refuse work: a false alarm must not become an outage.
    refuses_work: bool = False


# In order of precedence: the first condition that holds gives the status.
RULES: dict[Condition, Rule] = {
    "stopped": Rule("stopped", refuses_work=True),
    "engine_dead": Rule("unavailable", live=False, refuses_work=True),
    "device_context_lost": Rule("unavailable", live=False, refuses_work=True),
    "device_lost": Rule("unavailable", refuses_work=True),
    "device_needs_reset": Rule("unavailable", refuses_work=True),
    "engine_stalled": Rule("unavailable"),
    "engine_faulted": Rule("unavailable"),
    "engine_asleep": Rule("unavailable"),
    "check_failed": Rule("unavailable"),
    "draining": Rule("draining"),  # the drain itself refuses work, once its notice has passed
    "starting": Rule("starting"),
    "streams_stalled": Rule("degraded"),
    "failure_streak": Rule("degraded"),
    "device_degraded": Rule("degraded"),
    "out_of_memory": Rule("degraded"),
}
# The condition to which each of these kinds takes its device.
DEVICE_CONDITIONS: dict[str, Condition | None] = {
    "device_degraded": "device_degraded",
    "device_unavailable": "device_needs_reset",
    "device_lost": "device_lost",
    "device_recovered": None,
}


class Health(NamedTuple):
    status: Status
    reasons: tuple[Condition, ...]
    live: bool
    refuses_work: bool

    @property
    def ready(self) -> bool:
        return self.status in ("accepting", "degraded")

    @property
    def degrading(self) -> list[Condition]:
        return [reason for reason in self.reasons if RULES[reason].status == "degraded"]


def assess(
    conditions: Collection[Condition],
    unready_on: Collection[Condition] = (),
    restart_on: Collection[Condition] = (),
) -> Health:
    reasons = tuple(name for name in RULES if name in conditions)
    status: Status = RULES[reasons[0]].status if reasons else "accepting"
    if status == "degraded" and any(name in unready_on for name in reasons):
        status = "unavailable"
    return Health(
        status,
        reasons,
        live=all(RULES[name].live and name not in restart_on for name in reasons),
        refuses_work=any(RULES[name].refuses_work for name in reasons),
    )
