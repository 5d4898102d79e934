"""Applies the engine core's facts in the API server."""

from collections.abc import Callable
from typing import Any

import msgspec

from inferpulse.devices.diagnosis import Diagnosis
from inferpulse.engines.vllm.sequences import Binding, Sequences
from inferpulse.engines.vllm.transport import facts_in
from inferpulse.events.kinds import kv_cache
from inferpulse.events.kinds.diagnostic import RecoverableNativeFailure
from inferpulse.events.kinds.prefill import PromptCacheRestoreError
from inferpulse.events.kinds.resource import ComputeFailure
from inferpulse.node.engine import Load
from inferpulse.requests import engine_reports
from inferpulse.runtime import Runtime
from inferpulse.steps.windows import StepTimes


class CoreFacts:
    def __init__(
        self, runtime: Runtime, sequences: Sequences, on_broken: Callable[[str], None]
    ) -> None:
        self.evicted_blocks = 0
        self._runtime = runtime
        self._sequences = sequences
        self._on_broken = on_broken
        apply = runtime.requests.apply
        self._about_requests: dict[str, Callable[..., None]] = {
            "scheduled": sequences.scheduled,
            "prefill": lambda b, at, done: b.request.prefill_progress(done, index=b.index, at=at),
            "preempted": lambda b, at, usage: b.request.preempted(usage, index=b.index, at=at),
            "resumed": lambda b, at: b.request.resumed(index=b.index, at=at),
            "media_started": lambda b, at, items: apply(
                b.record, engine_reports.media_started, b.index, items, at=at
            ),
            "media_completed": lambda b, at: apply(
                b.record, engine_reports.media_completed, b.index, at=at
            ),
            "lookup_error": lambda b, at, error_type: sequences.note(
                b, kv_cache.CacheLookupError(b.index, error_type), at
            ),
            "imported": lambda b, at, tokens: sequences.note(
                b, kv_cache.RuntimeStateImportCompleted(b.index, tokens), at
            ),
            "import_failed": self._import_failed,
            "exported": self._exported,
        }
        self._about_engine: dict[str, Callable[..., object]] = {
            "sample": self._sample,
            "reset": lambda rank: runtime.bus.publish(kv_cache.CacheReset(), "engine"),
            "paused": lambda rank, paused: runtime.node.engine.set_asleep(paused),
            "broken": lambda rank, target: on_broken(target),
            "dead": self._dead,
        }

    def receive(self, message: Any) -> bool:
        """Returns whether the message was ours. Never raises: that would kill the engine."""
        facts = None
        try:
            if (facts := facts_in(message)) is not None:
                # By age, since the engine core's clock may be another machine's.
                offset = self._runtime.clock.monotonic() - message.timestamp
                for name, request_id, at, *values in facts:
                    self._apply(name, request_id, at + offset, message.engine_index, values)
        except Exception as error:
            self._runtime.errors.note("vllm_hook", error)
            self._on_broken("EngineCoreOutputs")
        return facts is not None

    def _apply(
        self, name: str, request_id: str | None, at: float, rank: int, values: list[Any]
    ) -> None:
        sequences = self._sequences
        if request_id is None and name in self._about_engine:
            self._about_engine[name](rank, *values)
        elif request_id is not None and name in self._about_requests:
            binding = sequences.bindings.get(request_id)
            if binding is None and name == "exported":
                binding = sequences.finished.pop(request_id, None)
            if binding is not None and sequences.scheduler_reports:
                self._about_requests[name](binding, at, *values)
        else:
            sequences.unknown.add(f"fact:{name}")

    def _sample(
        self, rank: int, times: Any, running: int, waiting: int, usage: float, evicted: int
    ) -> None:
        self.evicted_blocks += evicted
        timed = StepTimes(*times) if times else None
        self._runtime.node.engine.step(
            Load(running, waiting, usage), rank, timed.steps if timed else 0, timed
        )

    def _import_failed(self, binding: Binding, at: float, recomputed: bool) -> None:
        note = self._sequences.note
        note(binding, kv_cache.RuntimeStateImportFailed(binding.index), at)
        note(binding, PromptCacheRestoreError(binding.index, recomputed), at)
        if recomputed:
            note(binding, RecoverableNativeFailure("unknown"), at)

    def _exported(self, binding: Binding, at: float) -> None:
        done = kv_cache.RuntimeStateExportCompleted(binding.index, binding.prompt_tokens)
        if binding.record.outcome is None:
            self._sequences.note(binding, done, at)
        else:
            self._runtime.bus.publish(done, "engine", binding.record.id, at)

    def _dead(self, rank: int, found: dict[str, Any], in_step: bool) -> None:
        diagnosis = msgspec.convert(found, Diagnosis)
        if in_step and diagnosis.cause != "out_of_memory":
            failure = ComputeFailure(trigger="step_raised", error_type=diagnosis.error_type)
            self._runtime.bus.publish(failure, "engine")
        self._runtime.failures.engine_died(diagnosis)
