"""Ties vLLM's requests to ours, and reports their tokens and endings. Runs in the API server."""

import time
from collections.abc import Callable
from typing import Any

from inferpulse import current_request
from inferpulse.engines import Engine
from inferpulse.engines.bindings import Binding, Bindings
from inferpulse.engines.patching import Patcher
from inferpulse.engines.vllm import fields
from inferpulse.engines.vllm.outputs import finish_reason

_TARGETS = {
    "add_request": ["request", "prompt", "parent_req", "request_index"],
    "process_outputs": ["engine_core_outputs", "engine_core_timestamp"],
    "abort_requests": ["request_ids"],
    "get_num_unfinished_requests": [],
}
_ENDING = "_update_stats_from_finished", ["req_state", "finish_reason"]


class _Binding(Binding, eq=False, gc=False):
    has_output: bool = False
    corrupted: bool = False
    finish_reason: Any = None


def fits(patcher: Patcher, processor: Any) -> bool:
    """It takes the class too."""
    fitting = [patcher.has(processor, *target) for target in _TARGETS.items()]
    patcher.has(processor, *_ENDING)  # without it, a stop string's reason is a guess
    return patcher.has_fields(fields.SEQUENCES) and all(fitting)


class SequenceTracker:
    def __init__(
        self,
        engine: Engine,
        llm: Any,
        patcher: Patcher,
        count_ahead: Callable[[], int | None] | None = None,
    ) -> None:
        """`count_ahead` is for an engine that also has other API servers' requests."""
        self.unknown: set[str] = set()
        # Scheduling is reported live by the engine core; or else dated back from here.
        self.scheduler_reports = self.replays_scheduling = False
        self._engine = engine
        self._count_ahead = count_ahead
        self._processor = processor = llm.output_processor
        config = llm.vllm_config
        has_connector = getattr(config, "kv_transfer_config", None) is not None
        self.bindings = Bindings(engine, keeps_finished=has_connector)
        self._caching = has_connector or bool(config.cache_config.enable_prefix_caching)
        self._by_priority = getattr(config.scheduler_config, "policy", None) == "priority"
        self.working = fits(patcher, processor)
        if self.working:
            patcher.wrap(processor, "add_request", after=self._on_add)
            patcher.wrap(processor, "process_outputs", after=self._on_outputs)
            patcher.wrap(processor, "abort_requests", after=self._on_abort)
            patcher.wrap(processor, *_ENDING, before=self._on_ending)

    def use_scheduler_reports(self, live: bool) -> None:
        self.scheduler_reports, self.replays_scheduling = live, not live

    def stop(self) -> None:
        """Bind no further request. Those that are bound are reported to their end."""
        self.working = self.replays_scheduling = False

    def any_waiting_on_engine(self, compiling: int) -> bool:
        """Tracked or not. A realtime session that waits for its client's next input does not, nor
        do the `compiling` ones: how long a grammar takes is up to the client who sent it."""
        if self._processor.get_num_unfinished_requests() <= compiling:
            return False
        states = list(self._processor.request_states.values())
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
        handle, key, bindings = current_request(), request.request_id, self.bindings
        if (state := handle._state) is None or not self.working or key in bindings.by_key:
            return
        # vLLM adds a prompt's choices together and in order, so this counts as `choices` does.
        index, token_ids = len(state.sequences), request.prompt_token_ids
        prompt_tokens = None if token_ids is None else len(token_ids)
        binding = _Binding(key, handle, state, index, index - request_index, prompt_tokens)
        bindings.add(binding)
        if self.scheduler_reports:
            bindings.name_in_steps(binding, key, time.monotonic())
        if self._count_ahead is None:
            ahead = self._processor.get_num_unfinished_requests() - 1
        else:  # other API servers' priorities are not known here
            ahead = None if self._by_priority else self._count_ahead()
        bindings.queued(binding, ahead, request.priority if self._by_priority else None)

    def _on_ending(self, req_state: Any, finish_reason: Any, *_: Any, **__: Any) -> None:
        """The true reason: a stop string is found here, and the engine core never hears of it."""
        if (binding := self.bindings.by_key.get(req_state.request_id)) is not None:
            binding.finish_reason = finish_reason

    def _on_outputs(
        self,
        result: Any,
        engine_core_outputs: list[Any],
        engine_core_timestamp: float | None = None,
        *_: Any,
        **__: Any,
    ) -> None:
        find, still_running = self.bindings.by_key.get, self._processor.request_states
        replays = bool(engine_core_timestamp) and not self.scheduler_reports
        tokens, ended = [], []
        for output in engine_core_outputs:
            if (binding := find(key := output.request_id)) is None:
                continue
            if replays and output.events:
                self._replay_events(binding, output, engine_core_timestamp or 0)
            if not binding.has_output:
                self._on_first_output(binding, output)
            if count := len(output.new_token_ids):
                tokens.append((binding.state, binding.index, count))
            if output.num_nans_in_logits and not binding.corrupted:
                binding.corrupted = True
                self._engine.report(
                    "compute_failure", request=binding.request, trigger="nan_logits"
                )
            if key not in still_running:
                ended.append((binding, output))
        self.bindings.add_tokens(tokens)
        for binding, output in ended:
            self._finish(binding, output)

    def _on_first_output(self, binding: _Binding, output: Any) -> None:
        binding.has_output, stats = True, output.prefill_stats
        if not binding.is_started:
            self.bindings.start(binding, None, *self._prompt_counts(binding, stats))
        if written := getattr(stats, "num_cache_creation_tokens", 0):
            self.bindings.report(binding, "cache_recorded", written)

    def _replay_events(self, binding: Binding, output: Any, sent_at: float) -> None:
        request, index, now = binding.request, binding.index, time.monotonic()
        for event in output.events:
            # By age, since the engine core's clock may be another machine's.
            at, name = now - (sent_at - event.timestamp), event.type.name
            if name == "SCHEDULED" and binding.is_started:
                request.resumed(index=index, at=at)
            elif name == "SCHEDULED":
                self.bindings.start(
                    binding, at, *self._prompt_counts(binding, output.prefill_stats)
                )
            elif name == "PREEMPTED":
                request.preempted(index=index, at=at)
            elif name != "QUEUED":
                self.unknown.add(f"event:{name}")

    def _prompt_counts(
        self, binding: Binding, stats: Any
    ) -> tuple[int | None, int | None, int | None]:
        if stats is None or not self._caching:
            return binding.prompt_tokens, None, None
        return stats.num_prompt_tokens, stats.num_cached_tokens, stats.num_external_cached_tokens

    def _finish(self, binding: _Binding, output: Any) -> None:
        self.bindings.release(binding)
        in_core = output.finish_reason.name.lower() if output.finish_reason is not None else None
        reason = in_core if binding.finish_reason is None else binding.finish_reason.name.lower()
        if getattr(getattr(output, "error", None), "code", None) == "engine_paused":
            binding.request.unavailable()
        elif reason == "error":
            self._engine.report(
                "recoverable_native_failure", request=binding.request, cause="unknown"
            )
        elif reason in ("stop", None) and in_core != "stop":
            reason = "stop_string"
        elif reason == "stop":
            reason = finish_reason(output)
        elif reason not in ("length", "abort", "repetition"):
            self.unknown.add(f"finish_reason:{reason}")
        self.bindings.report(binding, "finished", reason)

    def _on_abort(self, aborted_ids: list[str], *_: Any, **__: Any) -> None:
        for request_id in aborted_ids:
            if (binding := self.bindings.by_key.get(request_id)) is not None:
                self.bindings.release(binding)
                self.bindings.report(binding, "finished", "abort")
