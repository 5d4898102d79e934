"""Ties vLLM's requests to ours, and reports their tokens and endings. Runs in the API server.

Ids are never parsed: `add_request` runs in the HTTP request's context, and binds them there.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from inferpulse.engines.patching import Patcher
from inferpulse.events.kinds.diagnostic import RecoverableNativeFailure
from inferpulse.events.kinds.kv_cache import CacheRecordCompleted
from inferpulse.events.kinds.resource import ComputeFailure
from inferpulse.requests import engine_reports
from inferpulse.requests.handle import Request, served_record
from inferpulse.requests.record import Record
from inferpulse.runtime import Runtime

# A connector reports the end of an export after the request has finished.
MAX_FINISHED_BINDINGS = 4096


@dataclass(slots=True)
class Binding:
    request: Request
    record: Record
    index: int
    prompt_index: int
    prompt_tokens: int | None
    scheduled: bool = False
    answered: bool = False
    corrupted: bool = False
    finish_reason: Any = None


class Sequences:
    def __init__(self, runtime: Runtime, engine: Any, patcher: Patcher) -> None:
        self.bindings: dict[str, Binding] = {}
        self.finished: OrderedDict[str, Binding] = OrderedDict()
        self.unknown: set[str] = set()
        # Scheduling is reported live by the engine core, and not dated back from here.
        self.scheduler_reports = False
        self._runtime = runtime
        self._processor = processor = engine.output_processor
        config = engine.vllm_config
        self._keeps_finished = getattr(config, "kv_transfer_config", None) is not None
        self._caching = self._keeps_finished or bool(config.cache_config.enable_prefix_caching)
        targets = {
            "add_request": ["request", "prompt", "parent_req", "request_index"],
            "process_outputs": ["engine_core_outputs", "engine_core_timestamp"],
            "abort_requests": ["request_ids"],
            "get_num_unfinished_requests": [],
            "has_request": ["request_id"],
        }
        self.working = all([patcher.has(processor, *target) for target in targets.items()])  # noqa: C419
        if self.working:
            patcher.wrap(processor, "add_request", after=self._on_add)
            patcher.wrap(processor, "process_outputs", after=self._on_outputs)
            patcher.wrap(processor, "abort_requests", after=self._on_abort)
            ending = ["req_state", "finish_reason"]
            patcher.wrap(processor, "_update_stats_from_finished", ending, before=self._on_ending)

    def any_waiting_on_engine(self) -> bool:
        """Tracked or not. A realtime session that waits for its client's next input does not."""
        if not self._processor.get_num_unfinished_requests():
            return False
        states = list(getattr(self._processor, "request_states", {}).values())
        return not states or not all(getattr(state, "streaming_input", False) for state in states)

    def _on_add(
        self,
        result: None,
        request: Any,
        prompt: Any = None,
        parent_req: Any = None,
        request_index: int = 0,
        *_: Any,
        **__: Any,
    ) -> None:
        served = served_record()
        if served is None or not self.working or request.request_id in self.bindings:
            return
        record, store = served
        # vLLM adds a prompt's choices together and in order, so this counts as `choices` does.
        index = len(record.sequences)
        token_ids = request.prompt_token_ids
        prompt_tokens = None if token_ids is None else len(token_ids)
        binding = Binding(
            Request(record, store), record, index, index - request_index, prompt_tokens
        )
        self.bindings[request.request_id] = binding
        binding.request.queued(self._count_ahead(), index=index)

    def _count_ahead(self) -> int | None:
        engine = self._runtime.node.engine
        if not engine.shared:
            return int(self._processor.get_num_unfinished_requests()) - 1
        running, waiting, _ = engine.load()
        return None if running is None or waiting is None else running + waiting

    def _on_ending(self, req_state: Any, finish_reason: Any, *_: Any, **__: Any) -> None:
        """The true reason: a stop string is found here, and the engine core never hears of it."""
        if (binding := self.bindings.get(req_state.request_id)) is not None:
            binding.finish_reason = finish_reason

    def _on_outputs(
        self,
        result: Any,
        engine_core_outputs: list[Any],
        engine_core_timestamp: float | None = None,
        *_: Any,
        **__: Any,
    ) -> None:
        # Once for the whole step, where a request's handle would do both for each token.
        with self._runtime.bus.lock:
            self._apply(engine_core_outputs, engine_core_timestamp, self._runtime.clock.monotonic())

    def _apply(self, outputs: list[Any], sent_at: float | None, now: float) -> None:
        bindings, still_running = self.bindings, self._processor.has_request
        for output in outputs:
            if (binding := bindings.get(output.request_id)) is None:
                continue
            if output.events and not self.scheduler_reports and sent_at:
                self._replay_events(binding, output, sent_at)
            if not binding.answered:
                self._on_first_output(binding, output)
            elif output.new_token_ids and binding.record.outcome is None:
                engine_reports.tokens(binding.record, now, binding.index, len(output.new_token_ids))
            if output.num_nans_in_logits and not binding.corrupted:
                binding.corrupted = True
                self.note(binding, ComputeFailure(trigger="nan_logits"))
            if not still_running(output.request_id):
                self._finish(binding, output)

    def _on_first_output(self, binding: Binding, output: Any) -> None:
        binding.answered = True
        stats = output.prefill_stats
        if stats is not None and not binding.scheduled:
            counts = *self._prompt_counts(binding, stats), binding.prompt_index
            store = self._runtime.requests
            store.apply(binding.record, engine_reports.prompt_known, binding.index, *counts)
        if written := getattr(stats, "num_cache_creation_tokens", 0):
            self.note(binding, CacheRecordCompleted(binding.index, written))
        binding.request.tokens(len(output.new_token_ids), index=binding.index)

    def _replay_events(self, binding: Binding, output: Any, sent_at: float) -> None:
        request, index, now = binding.request, binding.index, self._runtime.clock.monotonic()
        for event in output.events:
            # By age, since the engine core's clock may be another machine's.
            at, name = now - (sent_at - event.timestamp), event.type.name
            if name == "SCHEDULED" and binding.scheduled:
                request.resumed(index=index, at=at)
            elif name == "SCHEDULED":
                self.scheduled(binding, at, *self._prompt_counts(binding, output.prefill_stats))
            elif name == "PREEMPTED":
                request.preempted(index=index, at=at)
            elif name != "QUEUED":
                self.unknown.add(f"event:{name}")

    def scheduled(
        self,
        binding: Binding,
        at: float,
        prompt_tokens: int | None,
        cached_tokens: int | None,
        external_tokens: int | None,
    ) -> None:
        binding.scheduled = True
        binding.request.prefill_started(
            prompt_tokens,
            cached_tokens,
            external_tokens=external_tokens,
            prompt_index=binding.prompt_index,
            index=binding.index,
            at=at,
        )

    def note(self, binding: Binding, fact: Any, at: float | None = None) -> None:
        self._runtime.requests.apply(binding.record, engine_reports.note, fact, at=at)

    def _prompt_counts(
        self, binding: Binding, stats: Any
    ) -> tuple[int | None, int | None, int | None]:
        if stats is None or not self._caching:
            return binding.prompt_tokens, None, None
        return stats.num_prompt_tokens, stats.num_cached_tokens, stats.num_external_cached_tokens

    def _finish(self, binding: Binding, output: Any) -> None:
        self._release(output.request_id)
        in_core = output.finish_reason.name.lower() if output.finish_reason is not None else None
        reason = in_core if binding.finish_reason is None else binding.finish_reason.name.lower()
        if getattr(getattr(output, "error", None), "code", None) == "engine_paused":
            self._runtime.requests.apply(binding.record, engine_reports.refused, "unavailable")
        elif reason == "error":
            self.note(binding, RecoverableNativeFailure("unknown"))
        elif reason in ("stop", None) and in_core != "stop":
            reason = "stop_string"
        elif reason == "stop":
            reason = "eos" if output.stop_reason is None else "stop_token"
        elif reason not in ("length", "abort", "repetition"):
            self.unknown.add(f"finish_reason:{reason}")
        binding.request.finished(reason, index=binding.index)

    def _on_abort(self, aborted_ids: list[str], *_: Any, **__: Any) -> None:
        for request_id in aborted_ids:
            if (binding := self._release(request_id)) is not None:
                binding.request.finished("abort", index=binding.index)

    def _release(self, request_id: str) -> Binding | None:
        binding = self.bindings.pop(request_id, None)
        if binding is not None and self._keeps_finished:
            self.finished[request_id] = binding
            if len(self.finished) > MAX_FINISHED_BINDINGS:
                self.finished.popitem(last=False)
        return binding
