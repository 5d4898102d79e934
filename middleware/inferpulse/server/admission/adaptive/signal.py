"""What adaptive admission steers by: the scheduler's facts, or else first tokens, or nothing."""

import math
from typing import Literal, Protocol

from inferpulse.server.admission.adaptive.admitted import AdmittedRequests
from inferpulse.server.admission.adaptive.first_tokens import FirstTokenTimes, ObservedSlots
from inferpulse.server.admission.adaptive.load_snapshot import Resources
from inferpulse.server.admission.adaptive.step_times import Chunking

Source = Literal["scheduler", "first_tokens", "lost"]
# With work released and no sign of progress for this long, the signal is lost.
SILENCE_S = 5.0


class EngineFacts(Protocol):
    @property
    def load_reports(self) -> int: ...

    @property
    def reports_steps(self) -> bool: ...

    @property
    def shared(self) -> bool: ...

    @property
    def chunking(self) -> Chunking: ...

    def sizes(self) -> tuple[int | None, int | None]:
        """Its batch slots and its KV tokens."""

    def load(self) -> tuple[int | None, int | None, float | None]:
        """Its running and waiting sequences, and its KV use."""


class Signal:
    def __init__(self, engine: EngineFacts, admitted: AdmittedRequests) -> None:
        self.source: Source = "first_tokens"
        self.first_tokens = FirstTokenTimes()
        self._engine = engine
        self._admitted = admitted
        self._observed = ObservedSlots()
        self._progress: object = None
        self._heard_at = -math.inf

    @property
    def has_engine(self) -> bool:
        return self._engine.reports_steps and self._engine.sizes()[0] is not None

    def update(self, now: float, has_engine: bool) -> None:
        admitted = self._admitted
        progress = admitted.outputs, admitted.last_first_token_at
        if (heard := self._engine.load_reports if has_engine else progress) != self._progress:
            self._progress, self._heard_at = heard, now
        elif not admitted:
            self._heard_at = now
        if (silent_s := now - self._heard_at) <= SILENCE_S:
            self.source = "scheduler" if has_engine else "first_tokens"
        # One step can be long, and says nothing until it has ended.
        elif silent_s > 4 * sum(starting.prefill_s for starting in admitted.starting.values()):
            self.source = "lost"

    def resources(
        self, now: float, sequences: float, step_tokens: int, *, has_queue: bool
    ) -> Resources:
        """`sequences` are those that the gates have released to this engine."""
        if self.source == "lost":
            return Resources()
        if self.source == "first_tokens":
            return Resources(self._observe_slots(now, sequences, has_queue))
        (slots, capacity), (running, waiting, usage) = self._engine.sizes(), self._engine.load()
        if capacity is None and usage and (held := sum(e.held for e in self._admitted.endings)):
            capacity = int(held / usage)
        foreign = max((running or 0) + (waiting or 0) - sequences, 0)
        return Resources(slots, foreign, capacity, usage or 0, step_tokens)

    def _observe_slots(self, now: float, sequences: float, has_queue: bool) -> float | None:
        """An answer that does not stream has no first token to see, and is taken to be running."""
        is_overdue = False
        for ticket in self._admitted.starting:
            if ticket.request.stream:
                sequences -= ticket.request.choices
                overdue_at = ticket.since + self.first_tokens.overdue_after(ticket.uncached_tokens)
                is_overdue |= now > overdue_at
        self._observed.observe(now, sequences, is_overdue=is_overdue, is_limiting=has_queue)
        return self._observed.slots
