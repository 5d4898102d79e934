"""Takes one rank's step reports as they arrive, and holds them until they are applied.

A report is the time at which a step ended, or one of these:

    ("queued", key, at, prompt_tokens, is_exact)    unless exact, its wait began when it was sent
    ("began", at, changes, blocked, prefill_only)   see `StepLog.began`
    ("launched", began, returned)                   of the next step, if both steps have prompts
    ("removed", key, at)
    ("cache", report)                               see `schema/cache.py`
    ("lost",)                                       all is ignored until the next `restart`
    ("restart", keys)                               it is ignored unless reports were lost
"""

from collections import OrderedDict, deque
from typing import Any, NamedTuple

import msgspec

from inferpulse.schema.facts import Bound, Key, Steps

# They are applied four times a second. Past this, they are lost.
MAX_WAITING_REPORTS = 100_000
# Sequences that have been sent to an engine, and that it has not yet reported.
MAX_BOUND = 65_536
LOST = ("lost",)


class Waiting(NamedTuple):
    report: Any
    # It turns the report's times into ours.
    offset: float
    # For `queued`, if its sequence is known to be a request's.
    bound: Bound | None = None


class BoundSequences:
    """Which request each of one engine's keys belongs to."""

    def __init__(self) -> None:
        self._by_key: OrderedDict[Key, Bound] = OrderedDict()

    def add(self, bound: Bound) -> None:
        self._by_key[bound.key] = bound
        if len(self._by_key) > MAX_BOUND:
            self._by_key.popitem(last=False)

    def take(self, key: Key) -> Bound | None:
        return self._by_key.pop(key, None)


class StepReceiver:
    def __init__(self, bound: BoundSequences) -> None:
        self.waiting: deque[Waiting] = deque()
        self.bound = bound
        self.is_lost = False
        # The worker whose reports came last.
        self.source: str | None = None
        # The number of the scheduler's report that must come next.
        self._expected = 0

    def receive(self, worker: str, steps: Steps) -> None:
        """Every worker of a shared engine passes on the scheduler's reports, and the first to
        bring each one counts."""
        reports = steps.reports
        if isinstance(reports, bytes):
            reports = msgspec.msgpack.decode(reports)
        if (first := steps.number) is not None:
            if first > self._expected:
                self.lose()
            end = first + len(reports)
            reports = reports[max(self._expected - first, 0) :]
            self._expected = max(end, self._expected)
        if reports or self.source is None:
            self.source = worker
        for report in reports:
            name = None if isinstance(report, float) else report[0]
            if name == "lost" or len(self.waiting) >= MAX_WAITING_REPORTS:
                self.lose()
            elif self.is_lost == (name == "restart"):
                self.is_lost = False
                bound = self.bound.take(report[1]) if name == "queued" else None
                self.waiting.append(Waiting(report, steps.offset, bound))

    def lose(self) -> None:
        if not self.is_lost:
            self.is_lost = True
            self.waiting.append(Waiting(LOST, 0.0))
