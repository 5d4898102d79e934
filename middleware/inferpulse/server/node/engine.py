"""What is known about the engine as a whole: its sizes, its load, and whether it steps."""

from collections.abc import Callable, Iterable, Sequence
from threading import RLock
from typing import Any

from msgspec.structs import replace

from inferpulse.common.clock import Clock
from inferpulse.schema.codes import Condition
from inferpulse.schema.devices import DeviceSelection
from inferpulse.schema.engine import EngineFacts, EngineInfo, Hooks, Load
from inferpulse.schema.facts import EngineDescribed, StepsTimed
from inferpulse.schema.kinds.kv_cache import CachePressureCleared, CachePressureCrossed
from inferpulse.schema.kinds.node import AvailableModelSetChanged, AvailableStageSetChanged
from inferpulse.schema.messages import StepModels
from inferpulse.schema.runs import Launch
from inferpulse.schema.step_model import FittedModel
from inferpulse.server.admission.adaptive.step_times import Chunking
from inferpulse.server.admission.request_policy import PriorityOrder
from inferpulse.server.link.events import Events
from inferpulse.server.link.link import Link
from inferpulse.server.node.availability import Availability
from inferpulse.server.requests.open_requests import OpenRequests

KV_HIGH_MARK = 0.9
KV_LOW_MARK = 0.75
MAX_NAMES = 256
_UNKNOWN = Load()
_INACTIVE: tuple[Condition, ...] = ("engine_asleep", "engine_faulted", "engine_dead")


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


class EngineState:
    def __init__(
        self,
        link: Link,
        events: Events,
        clock: Clock,
        lock: RLock,
        availability: Availability,
        info: EngineInfo,
        requests: OpenRequests,
    ) -> None:
        self.has_work: Callable[[], bool] = requests.engine_has_work
        # Whether it has work that a drain must wait for, beyond the requests that are open here.
        self.is_busy: Callable[[], bool] = lambda: False
        # Other workers feed the same engine, so our having no work says nothing of its load.
        self.shared = False
        self.reports_cache = False
        self.max_requests: int | None = None
        self.chunking = Chunking()
        # Set if it schedules by each request's own priority.
        self.priority_order: PriorityOrder | None = None
        self.priority_header: bytes | None = None
        self.devices: DeviceSelection | None = None
        # The process that has started the engine, if this one has not.
        self.top_pid: int | None = None
        # On all of its hosts.
        self.total_devices: int | None = None
        self.under_pressure = self.lacks_room = False
        # Each request also runs on another node, and the two halves wait for each other.
        self.is_paired = False
        # On a decode node: has the prefill node free the blocks of a request that will not be
        # served. It takes the request's id and its `kv_transfer_params`, on the event loop.
        self.release_prefill: Callable[[str, dict[str, Any]], object] | None = None
        self.load_reports = self.steps = 0
        # The last that the companion has sent, under adaptive admission.
        self.step_models: list[FittedModel] = []
        self.models: list[str] = []
        self.adapters: list[str] = []
        self.stages_now: list[str] = []
        self._is_warm: Callable[[], bool] | None = None
        self._link = link
        self._events = events
        self._now = clock.monotonic
        self._requests = requests
        self._advice: dict[str, str] = {}
        self._launch = Launch()
        self._lock = lock
        self._availability = availability
        self._info = info
        self._times_steps = False
        self._stages: list[str] = []
        self._loads: dict[int, Load] = {}
        # Whether every step is reported, if the engine has said.
        self._every_step: bool | None = None
        self._wakes = 0
        self._reported_at = 0.0
        self._busy_since: float | None = None
        self._on_step: list[Callable[[], None]] = []
        requests.reports.on_preempted.append(self._on_preemption)
        events.consume(["cache_trim"], lambda _, data: self._on_preemption(data["kv_usage_ratio"]))
        link.handle(StepModels, self._take_models)

    @property
    def facts(self) -> EngineFacts:
        return self._info.facts

    @property
    def context_tokens(self) -> int | None:
        return self.facts.context_tokens

    def sizes(self) -> tuple[int | None, int | None]:
        return self.facts.batch_slots, self.facts.kv_capacity_tokens

    def on_step(self, callback: Callable[[], None]) -> None:
        """It is called after each report of the load, on the engine's thread."""
        self._on_step.append(callback)

    @property
    def reports_steps(self) -> bool:
        """Whether silence means a stall."""
        return bool(self._loads) if self._every_step is None else self._every_step

    @property
    def stepped_at(self) -> float:
        return max(self._requests.reports.tokens_at, self._reported_at)

    @property
    def reports_requests(self) -> bool:
        return self._info.reports_requests

    @property
    def progress_count(self) -> int:
        """Rises whenever the engine shows that it is not hung."""
        return self.steps + self._wakes + self._requests.reports.finished_sequences

    @property
    def last_reported_work(self) -> bool:
        return any(load.running or load.waiting for load in list(self._loads.values()))

    @property
    def _inactive(self) -> bool:
        return any(map(self._availability.holds, _INACTIVE))

    def step_is_due(self) -> bool:
        active = self.reports_steps and not self._inactive and self._is_warm is None
        return active and self.has_work()

    @property
    def node_stopped(self) -> bool:
        return self._availability.holds("stopped")

    def describe(self, **facts: Any) -> None:
        self.shared = facts.pop("shared", self.shared)
        self.reports_cache = facts.pop("reports_cache", self.reports_cache)
        self.max_requests = facts.pop("max_requests", self.max_requests)
        self.chunking = Chunking(
            facts.pop("step_tokens", self.chunking.step_tokens),
            facts.pop("chunk_tokens", self.chunking.chunk_tokens),
        )
        self.priority_order = facts.pop("priority_order", self.priority_order)
        self.priority_header = facts.pop("priority_header", self.priority_header)
        self.is_paired = facts.pop("is_paired", self.is_paired)
        self.release_prefill = facts.pop("release_prefill", self.release_prefill)
        self._stages = facts.pop("stages", self._stages)
        self._advice = facts.pop("advice", self._advice)
        self._launch = facts.pop("launch", self._launch)
        self._info.describe(replace(self.facts, **facts))
        more = self.shared, self._advice, self.total_devices, *self.chunking, self._launch
        self._link.record(EngineDescribed(self._now(), self.facts, *more))

    def time_steps(self) -> None:
        """For the `application` span."""
        self._times_steps = True

    def set_devices(self, devices: DeviceSelection, total: int | None) -> None:
        self.devices, self.total_devices = devices, total
        self.describe()

    def set_hooks(
        self,
        hooks: Hooks | None,
        *,
        every_step: bool,
        has_work: Callable[[], bool] | None,
        is_busy: Callable[[], bool] | None,
    ) -> None:
        self.describe(hooks=hooks)
        self._every_step = every_step
        self.has_work = has_work or self.has_work
        self.is_busy = is_busy or has_work or self.is_busy

    def step(self, load: Load, rank: int, durations: Sequence[float] | None) -> None:
        """`None` is one step, of a length that is not given."""
        before, self._loads[rank] = self._loads.get(rank, _UNKNOWN), load
        self.load_reports += 1
        if durations is not None:
            steps = len(durations)
        else:  # it computed nothing if nothing was running, before it or after
            steps = 0 if load.running == 0 and not before.running else 1
        if self._times_steps and steps:
            self._record_times(load, durations)
        self.steps += steps
        if durations is None:
            self._reported_at = self._now()
        if steps:
            self._availability.set("engine_stalled", False)
        if not self.under_pressure and (load.kv_usage or 0) >= KV_HIGH_MARK:
            self._cross(CachePressureCrossed(load.kv_usage, "usage"))
        for notify in self._on_step:
            notify()

    def warm_up(self, is_warm: Callable[[], bool]) -> None:
        self._is_warm = is_warm
        self._availability.set("starting", True, "engine")

    def is_warming_up(self) -> bool:
        if (is_warm := self._is_warm) is not None and is_warm():
            self._is_warm = None
            self._availability.set("starting", False, "engine")
        return self._is_warm is not None

    def set_asleep(self, asleep: bool) -> None:
        self._wakes += 1
        self._availability.update({"engine_asleep": asleep, "engine_stalled": False})

    def set_faulted(self, faulted: bool) -> None:
        if faulted != self._availability.holds("engine_faulted"):
            self._wakes += 1
            self._availability.update({"engine_faulted": faulted, "engine_stalled": False})

    def set_models(self, models: list[str], adapters: list[str]) -> None:
        names = models[:MAX_NAMES], adapters[:MAX_NAMES]
        if names != (self.models, self.adapters):
            self.models, self.adapters = names
            self._events.publish(AvailableModelSetChanged(*names), "engine")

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

    def kv_usage(self) -> float | None:
        return self.load().kv_usage

    @property
    def has_reported_load(self) -> bool:
        return bool(self._loads)

    def tick(self, now: float) -> None:
        self.is_warming_up()
        with self._lock:
            if self._busy_since is not None and not self.step_is_due():
                self._busy_since = None
            if self.under_pressure and self._highest_kv_usage() < KV_LOW_MARK:
                self.under_pressure = False
                self._events.publish(CachePressureCleared(self.kv_usage()), "engine")
            if (stages := [] if self._inactive else self._stages) != self.stages_now:
                self.stages_now = stages
                self._events.publish(AvailableStageSetChanged(list(stages)), "engine")

    def _record_times(self, load: Load, durations: Sequence[float] | None) -> None:
        with self._lock:
            now, steps = self._now(), len(durations or ()) or 1
            if durations is None:
                durations = [] if self._busy_since is None else [now - self._busy_since]
            self._busy_since = None if load.running == 0 else now
            self._link.record(StepsTimed(now, steps, list(map(float, durations)), load.running))

    def _highest_kv_usage(self) -> float:
        if self.load().kv_usage is None:
            # With no readings, pressure that a preemption raised lasts while there is work.
            return 1.0 if self.has_work() else 0.0
        return max(load.kv_usage or 0 for load in list(self._loads.values()))

    def _on_preemption(self, kv_usage: float | None) -> None:
        self._cross(CachePressureCrossed(kv_usage, "preemption"))

    def _take_models(self, message: StepModels) -> None:
        self.step_models = message.models

    def _cross(self, crossing: CachePressureCrossed) -> None:
        with self._lock:
            if not self.under_pressure:
                self.under_pressure = True
                self._events.publish(crossing, "engine")
