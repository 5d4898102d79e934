"""What adaptive admission steers by: the scheduler's facts, or else first tokens, or nothing."""

import math
from typing import Literal, Protocol

from inferpulse.schema.step_model import FittedModel
from inferpulse.server.admission.adaptive.admitted import AdmittedRequests
from inferpulse.server.admission.adaptive.first_tokens import FirstTokenTimes, ObservedSlots
from inferpulse.server.admission.adaptive.load_snapshot import Band, Resources
from inferpulse.server.admission.adaptive.step_times import Chunking, StepTimes

Source = Literal["scheduler", "first_tokens", "lost"]
# With work released and no sign of progress for this long, the signal is lost.
SILENCE_S = 5.0
# One step runs while the next is filled, so this many keep the engine busy.
QUEUED_STEPS = 2
# The share of a slot's time that may be lost while the next request is handed over.
_LOST_SHARE = 0.02


class EngineFacts(Protocol):
    @property
    def load_reports(self) -> int: ...

    @property
    def steps(self) -> int: ...

    @property
    def stepped_at(self) -> float:
        """When the result of its last step came."""

    @property
    def reports_steps(self) -> bool: ...

    @property
    def lacks_room(self) -> bool:
        """By its own account, which may be stricter than its slots and its KV use show."""

    @property
    def shared(self) -> bool: ...

    @property
    def chunking(self) -> Chunking: ...

    @property
    def step_models(self) -> list[FittedModel]:
        """The last that the companion has sent."""

    def sizes(self) -> tuple[int | None, int | None]:
        """Its batch slots and its KV tokens."""

    def load(self) -> tuple[int | None, int | None, float | None]:
        """Its running and waiting sequences, and its KV use."""


class Signal:
    def __init__(self, engine: EngineFacts, admitted: AdmittedRequests, times: StepTimes) -> None:
        self.source: Source = "first_tokens"
        self.first_tokens = FirstTokenTimes()
        self._engine = engine
        self._admitted = admitted
        self._times = times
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
        elif silent_s > 4 * sum(one.time.prefill_s for one in admitted.starting.values()):
            self.source = "lost"

    def resources(self, now: float, total: Band) -> Resources:
        """`total` is what the gates have released to this engine."""
        if self.source == "lost":
            return Resources()
        if self.source == "first_tokens":
            slots = self._observe_slots(now, total)
            # A few more than seem to fit are sent, and show whether they do.
            return Resources() if slots is None else Resources(slots, unstarted=2 + slots // 8)
        (slots, capacity), (running, waiting, usage) = self._engine.sizes(), self._engine.load()
        if capacity is None and usage and (held := sum(e.held for e in self._admitted.endings)):
            capacity = int(held / usage)
        times, handovers_s = self._times, self._admitted.handovers_s
        handover_s = handovers_s[len(handovers_s) * 9 // 10] + QUEUED_STEPS * self._admitted.step_s
        full_step_s = times.full_step_s or math.inf
        steps = QUEUED_STEPS + handover_s / full_step_s
        # The slots that would stand empty, if each were filled only once it had come free.
        step_s = self._admitted.step_s
        idle = total.turnover * (handover_s / step_s if step_s else 2 * QUEUED_STEPS)
        return Resources(
            slots or math.inf,
            max((running or 0) + (waiting or 0) - total.sequences, 0),
            capacity or math.inf,
            (capacity or 0) * (usage or 0),
            steps * times.step_tokens * times.ranks,
            math.ceil(3 * idle) if idle > _LOST_SHARE * total.sequences else 0,
            bool(waiting) and self._engine.lacks_room,
        )

    def _observe_slots(self, now: float, total: Band) -> float | None:
        """An answer that does not stream has no first token to see, and is taken to be running."""
        is_overdue = any(
            now - ticket.since > self.first_tokens.overdue_after(ticket.uncached_tokens)
            for ticket in self._admitted.starting
            if ticket.request.stream
        )
        streaming = total.sequences - total.unstarted
        self._observed.observe(now, streaming, is_overdue=is_overdue, is_limiting=total.waiting > 0)
        return self._observed.slots
