"""Time in which a request was held up, whichever request it was, with the cause."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING

from inferpulse.requests.costs import Cause

if TYPE_CHECKING:
    from inferpulse.steps.account import Account

MAX_LOSSES = 4096
_END = attrgetter("end")


@dataclass(slots=True)
class Loss:
    start: float
    end: float
    cause: Cause
    culprit: "Account | None" = None
    tenant: str | None = None
    # The share of it that was garbage collection.
    collecting: float = 0.0


class LossLog:
    """In order of time, with no overlaps. It keeps the latest `MAX_LOSSES` at most."""

    def __init__(self) -> None:
        self._losses: list[Loss] = []
        self._forgotten_until = -math.inf
        self.added = 0
        self.last_end = -math.inf

    def add(self, loss: Loss) -> None:
        loss.start = max(loss.start, self.last_end)
        if loss.end <= loss.start:
            return
        losses, self.last_end = self._losses, loss.end
        if losses and losses[-1].end == loss.start and _same_cause(losses[-1], loss):
            losses[-1].end = loss.end
            return
        if len(losses) >= MAX_LOSSES:
            self._forgotten_until = losses[MAX_LOSSES // 4 - 1].end
            del losses[: MAX_LOSSES // 4]
        losses.append(loss)
        self.added += 1

    def between(self, start: float, end: float, *, forgotten: bool = True) -> Iterator[Loss]:
        """Those that overlap that time. With `forgotten`, what is no longer kept is one of them."""
        if forgotten and start < self._forgotten_until:
            yield Loss(start, self._forgotten_until, "unexplained")
        losses = self._losses
        for position in range(bisect_right(losses, start, key=_END), len(losses)):
            if (loss := losses[position]).start >= end:
                return
            yield loss


def _same_cause(one: Loss, other: Loss) -> bool:
    return (one.cause, one.culprit, one.tenant) == (other.cause, other.culprit, other.tenant)
