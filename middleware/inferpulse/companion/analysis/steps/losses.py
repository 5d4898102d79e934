"""Time in which a request was held up, whichever request it was, with the cause."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING

from inferpulse.schema.codes import DelayCause

if TYPE_CHECKING:
    from inferpulse.companion.analysis.steps.account import Account

MAX_LOSSES = 4096
_START, _END = attrgetter("start"), attrgetter("end")


@dataclass(slots=True)
class Loss:
    start: float
    end: float
    cause: DelayCause
    culprit: "Account | None" = None
    tenant: str | None = None
    # The share of it that was garbage collection.
    collecting: float = 0.0
    # It is all that its culprit's prompt took, and too short for a timeline to name that request.
    is_minor: bool = False


class LossLog:
    """In order of time, with no overlaps. It keeps the latest `MAX_LOSSES` at most."""

    def __init__(self, after: float = -math.inf) -> None:
        """Time before `after` is in another log, and is left out of this one."""
        self._losses: list[Loss] = []
        self._forgotten_until = -math.inf
        self.added = 0
        self.last_end = after

    def add(self, loss: Loss) -> None:
        loss.start = max(loss.start, self.last_end)
        if loss.end <= loss.start:
            return
        losses, self.last_end = self._losses, loss.end
        if losses and losses[-1].end == loss.start and _same_cause(losses[-1], loss):
            losses[-1].end, losses[-1].is_minor = loss.end, False
            return
        if len(losses) >= MAX_LOSSES:
            self._forgotten_until = losses[MAX_LOSSES // 4 - 1].end
            del losses[: MAX_LOSSES // 4]
        losses.append(loss)
        self.added += 1

    def between(self, start: float, end: float, *, forgotten: bool = True) -> list[Loss]:
        """Those that overlap that time. With `forgotten`, what is no longer kept is one of them."""
        losses = self._losses
        first = bisect_right(losses, start, key=_END)
        found = losses[first : bisect_left(losses, end, first, key=_START)]
        if forgotten and start < self._forgotten_until:
            found.insert(0, Loss(start, self._forgotten_until, "unexplained"))
        return found


def _same_cause(one: Loss, other: Loss) -> bool:
    return (one.cause, one.culprit, one.tenant) == (other.cause, other.culprit, other.tenant)
