"""What counts as progress, and the stalls that follow from having none.

Progress is real output to a request that was waiting for it, or a step that computed something.
Empty steps, first chunks, keep-alives and probes are not.
"""

import math
from collections.abc import Collection

from inferpulse.server.node.availability import Availability
from inferpulse.server.node.engine import EngineState
from inferpulse.server.node.fault_conditions import COOL_DOWN_S
from inferpulse.server.node.stall import StallTimer
from inferpulse.server.node.traffic import StreamActivity


def stream_activity(
    outputs_before: int, outputs: int, *, from_engine: bool
) -> StreamActivity | None:
    """From a request's count of outputs at two polls. `None` if it made no progress between them.

    A stream's first outputs do not count: a hung server can still send each new stream one."""
    if not 0 < outputs_before < outputs:
        return None
    return StreamActivity.ENGINE_ADVANCED if from_engine else StreamActivity.ADVANCED


class ProgressWatch:
    def __init__(self, availability: Availability, engine: EngineState, timeout: float) -> None:
        self.last_progress_at = -math.inf
        self._availability = availability
        self._engine = engine
        self._engine_timer = StallTimer(timeout)
        self._streams_timer = StallTimer(timeout)
        self._engine_progress = self._load_reports = self._completed = 0
        self._had_work_at = -math.inf

    def tick(self, now: float, activities: Collection[StreamActivity], completed: int) -> None:
        """`completed` is the total of this worker's requests."""
        engine = self._engine
        by_engine = (
            engine.progress_count != self._engine_progress
            or StreamActivity.ENGINE_ADVANCED in activities
        )
        on_wire = completed != self._completed or StreamActivity.ADVANCED in activities
        self._engine_progress, self._completed = engine.progress_count, completed
        if by_engine or on_wire:
            self.last_progress_at = now
        # Where the engine says which requests are its own, the others' output is not its progress.
        self._watch_engine(now, by_engine or (on_wire and not engine.reports_requests))
        self._watch_streams(now, by_engine or on_wire, StreamActivity.WAITING in activities)

    def _watch_engine(self, now: float, advanced: bool) -> None:
        engine = self._engine
        has_work = engine.step_is_due()
        if has_work:
            self._had_work_at = now
        idle_s = now - self._had_work_at
        reported, self._load_reports = (
            engine.load_reports != self._load_reports,
            engine.load_reports,
        )
        stalled = self._engine_timer.stalled(now, has_work=has_work, advanced=advanced)
        if stalled and has_work:
            self._availability.set("engine_stalled", True)
        elif advanced:
            self._availability.set("engine_stalled", False)
        elif stalled and not engine.last_reported_work and (reported or idle_s >= COOL_DOWN_S):
            # An unready node gets no requests, so no progress could ever clear it.
            self._engine_timer.reset()
            self._availability.set("engine_stalled", False)

    def _watch_streams(self, now: float, advanced: bool, any_waiting: bool) -> None:
        asleep = self._availability.holds("engine_asleep")
        waiting = any_waiting and not (self._engine.reports_steps or asleep)
        stalled = self._streams_timer.stalled(
            now, has_work=waiting, advanced=advanced or not waiting
        )
        self._availability.set("streams_stalled", stalled)
