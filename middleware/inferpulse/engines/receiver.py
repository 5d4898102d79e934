"""Applies the updates of an engine's schedulers, in the server."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec

from inferpulse.engines.bindings import Binding, Bindings
from inferpulse.engines.engine import Engine
from inferpulse.engines.loads import LoadReporter
from inferpulse.engines.updates import Update
from inferpulse.schema.catalogue import KINDS
from inferpulse.schema.devices import Diagnosis
from inferpulse.schema.facts import Steps

# It takes the rank, the time, and then the event's values.
Handler = Callable[..., object]

# These events become the report of the same name. One that has a kind's name brings its data.
_REPORTS = frozenset(
    ("prefill_progress", "preempted", "resumed", "media_started", "media_completed")
)
_EXPORTED = "runtime_state_export_completed"
_OF_WHOLE_REQUEST = ("recoverable_native_failure", "compute_failure")
_Count = Annotated[int, msgspec.Meta(ge=0)] | None
# A prompt's tokens, those that were cached, and of those the ones from another tier.
_PromptCounts = tuple[_Count, _Count, _Count]


class UpdateReceiver:
    def __init__(
        self,
        engine: Engine,
        loads: LoadReporter,
        on_death: Callable[[Diagnosis], object],
        handlers: Mapping[str, Handler],
    ) -> None:
        """`handlers` are for the events of no sequence that only this engine has."""
        # The names of events that nothing here expects.
        self.unknown: set[str] = set()
        self._engine = engine
        self._loads = loads
        self._on_death = on_death
        self._handlers: dict[str, Handler] = {
            "reset": lambda rank, at: engine.report("cache_reset"),
            "paused": lambda rank, at, paused: engine.asleep() if paused else engine.awake(),
            "out_of_memory": lambda rank, at, found: engine.ran_out_of_memory(
                msgspec.convert(found, Diagnosis)
            ),
            "dead": self._dead,
            **handlers,
        }
        self._runtime = engine._runtime()
        self._bindings: Bindings | None = None
        # The ranks whose steps are passed on.
        self._logged: set[int] = set()

    def follow(self, bindings: Bindings, handlers: Mapping[str, Handler] | None = None) -> None:
        """Until then, and after `stop_following`, events of sequences are ignored."""
        self._bindings = bindings
        self._handlers.update(handlers or {})

    def log_steps(self, rank: int, *, with_cache: bool) -> None:
        """Before any step, or a request would be taken to wait for the only rank that has run."""
        if with_cache:
            self._engine._explain_misses()
        if rank not in self._logged:
            self._logged.add(rank)
            self._record_steps(rank, [])

    def stop_following(self) -> None:
        """No more will come, or none that can be trusted."""
        ranks, self._logged, self._bindings = self._logged, set(), None
        for rank in ranks:
            self._record_steps(rank, [("lost",)])

    def receive(self, rank: int, update: Update, offset: float = 0.0) -> None:
        """`offset` turns the scheduler's times into ours."""
        if update.load is not None:
            self._loads.report(update.load, rank=rank, durations=update.durations)
        bindings = self._bindings
        for name, key, at, *values in update.events:
            if key is None:
                if (handler := self._handlers.get(name)) is None:
                    self.unknown.add(f"fact:{name}")
                else:
                    handler(rank, at + offset, *values)
            elif bindings is not None:
                if (binding := bindings.by_key.get(key)) is None and name == _EXPORTED:
                    binding = bindings.find_finished(key)
                if binding is not None:
                    self._apply(bindings, binding, name, at + offset, values)
        if update.steps is not None and rank in self._logged:
            now = self._runtime.clock.monotonic()
            self._runtime.link.record(Steps(now, rank, update.steps, update.steps_before, offset))

    def _apply(
        self, bindings: Bindings, binding: Binding, name: Any, at: float, values: list[Any]
    ) -> None:
        if name == "scheduled":
            binding.is_stub = values[0] == 1 and (binding.prompt_tokens or 0) > 1
            if not binding.is_stub:
                bindings.start(binding, at, *msgspec.convert(values, _PromptCounts))
        elif name == "first_output":
            *counts, written = values
            bindings.start(binding, None, *msgspec.convert(counts, _PromptCounts))
            if written:
                bindings.report(binding, "cache_recorded", written, at=at)
        elif name in _REPORTS:
            getattr(binding.request, name)(*values, index=binding.index, at=at)
        elif name in KINDS:
            data: dict[str, Any] = {} if name in _OF_WHOLE_REQUEST else {"index": binding.index}
            if name == _EXPORTED:
                data["tokens"] = binding.prompt_tokens
            self._engine.report(name, request=binding.request, at=at, **data, **values[0])
        else:
            self.unknown.add(f"fact:{name}")

    def _record_steps(self, rank: int, reports: list[Any]) -> None:
        self._runtime.link.send(Steps(self._runtime.clock.monotonic(), rank, reports))

    def _dead(self, rank: int, at: float, found: dict[str, Any], in_step: bool) -> None:
        diagnosis = msgspec.convert(found, Diagnosis)
        if in_step and diagnosis.cause != "out_of_memory":
            error_type = diagnosis.error_type
            self._engine.report("compute_failure", trigger="step_raised", error_type=error_type)
        self._on_death(diagnosis)
