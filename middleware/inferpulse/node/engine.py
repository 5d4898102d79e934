"""What is known about the engine as a whole: its sizes, its load, and whether it steps."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from inferpulse.events.bus import Bus
from inferpulse.events.event import Event
from inferpulse.events.kinds.kv_cache import CachePressureCleared, CachePressureCrossed
from inferpulse.events.kinds.node import AvailableModelSetChanged, AvailableStageSetChanged
from inferpulse.node.availability import Availability
from inferpulse.node.stall import StallTimer
from inferpulse.steps.windows import StepTimes, StepWindows

KV_HIGH_MARK = 0.9
KV_LOW_MARK = 0.75
MAX_NAMES = 256


class Load(NamedTuple):
    running: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None


def sum_known(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def combine(loads: list[Load]) -> Load:
    usages = [load.kv_usage for load in loads if load.kv_usage is not None]
    return Load(
        sum_known(load.running for load in loads),
        sum_known(load.waiting for load in loads),
        sum(usages) / len(usages) if usages else None,
    )


@dataclass(slots=True)
class EngineFacts:
    name: str | None = None
    version: str | None = None
    # How deep the hooks go: "api" or "scheduler" for vLLM.
    hooks: str | None = None
    context_tokens: int | None = None
    block_size: int | None = None
    kv_capacity_tokens: int | None = None
    batch_slots: int | None = None


class EngineState:
    def __init__(
        self,
        bus: Bus,
        availability: Availability,
        stall_timeout: float,
        steps_per_window: int,
        has_work: Callable[[], bool],
    ) -> None:
        self.windows = StepWindows(steps_per_window)
        self.facts = EngineFacts()
        self.has_work = has_work
        # Whether every step is reported, so that silence means a stall.
        self.reports_steps = False
        # Other front ends feed the same engine, so our having no work says nothing of its load.
        self.shared = False
        self.steps = 0
        self.under_pressure = False
        self.models: list[str] = []
        self.adapters: list[str] = []
        self.stages: list[str] = []
        self.stages_now: list[str] = []
        self._bus = bus
        self._availability = availability
        self._loads: dict[int, Load] = {}
        self._steps_at_tick = 0
        self._busy_since: float | None = None
        self._timer = StallTimer(stall_timeout)
        bus.consume(["cache_trim"], self._on_preemption)

    def step(
        self, load: Load, rank: int = 0, steps: int = 1, times: StepTimes | None = None
    ) -> None:
        self._loads[rank] = load
        if self.windows.wanted and steps:
            self._add_to_window(load, steps, times)
        self.steps += steps
        if steps and self._availability.holds("engine_stalled"):
            self._availability.set("engine_stalled", False)
        if not self.under_pressure and (load.kv_usage or 0) >= KV_HIGH_MARK:
            self._cross(CachePressureCrossed(load.kv_usage, "usage"))

    def set_asleep(self, asleep: bool) -> None:
        self._timer.reset()
        self._availability.update({"engine_asleep": asleep, "engine_stalled": False})

    def set_models(self, models: list[str], adapters: list[str]) -> None:
        names = models[:MAX_NAMES], adapters[:MAX_NAMES]
        if names != (self.models, self.adapters):
            self.models, self.adapters = names
            self._bus.publish(AvailableModelSetChanged(*names), "engine")

    def load(self) -> Load:
        loads = list(self._loads.values())
        if not loads or self._availability.holds("engine_dead"):
            return Load()
        total = combine(loads)
        looks_busy = total.running or total.waiting or (total.running is None and total.kv_usage)
        if looks_busy and not self.shared and not self.has_work():
            # An idle engine sends no samples, so its last one can be from when it was busy.
            return Load(total.running and 0, total.waiting and 0, None)
        return total

    def tick(self, now: float) -> None:
        holds = self._availability.holds
        resting = holds("engine_asleep") or holds("engine_dead")
        steps, before = self.steps, self._steps_at_tick
        self._steps_at_tick = steps
        owes_step = self.reports_steps and not resting and self.has_work()
        if not owes_step:
            self._busy_since = None
        if self._timer.stalled(now, has_work=owes_step, advanced=steps != before) and owes_step:
            self._availability.set("engine_stalled", True)
        elif steps != before:
            self._availability.set("engine_stalled", False)
        if self.under_pressure and self._fullest_cache() < KV_LOW_MARK:
            self.under_pressure = False
            self._bus.publish(CachePressureCleared(self.load().kv_usage), "engine")
        if (stages := [] if resting else self.stages) != self.stages_now:
            self.stages_now = stages
            self._bus.publish(AvailableStageSetChanged(list(stages)), "engine")

    def _add_to_window(self, load: Load, steps: int, times: StepTimes | None) -> None:
        with self._bus.lock:
            now = self._bus.clock.monotonic()
            if times is None and steps == 1 and self._busy_since is not None:
                times = StepTimes(1, took := now - self._busy_since, took, took)
            self._busy_since = None if load.running == 0 else now
            self.windows.add(now, steps, times, load.running)

    def _fullest_cache(self) -> float:
        if self.load().kv_usage is None:
            # With no readings, pressure that a preemption raised lasts while there is work.
            return 1.0 if self.has_work() else 0.0
        return max(load.kv_usage or 0 for load in list(self._loads.values()))

    def _on_preemption(self, event: Event) -> None:
        self._cross(CachePressureCrossed(event.data["kv_usage_ratio"], "preemption"))

    def _cross(self, crossing: CachePressureCrossed) -> None:
        with self._bus.lock:
            if not self.under_pressure:
                self.under_pressure = True
                self._bus.publish(crossing, "engine")
