"""Why vLLM's scheduler left requests waiting, from what it did in its last `schedule`."""

from typing import Any

from inferpulse.engines.patching import Patcher


def kv_usage(scheduler: Any) -> float:
    read = getattr(scheduler, "get_kv_cache_usage", None)  # the oldest versions have none
    return float(read() if read else scheduler.kv_cache_manager.usage)


class WaitWatcher:
    """Notes the last waiting request that the scheduler looked at, and a refusal by the cache.

    The scheduler asks the cache for each running request at every step. So `allocate_slots` is
    watched only from the first look at a waiting request until `schedule` has returned."""

    def __init__(self, scheduler: Any, patcher: Patcher) -> None:
        self.last_seen: Any = None
        self._was_refused = False
        self._scheduler = scheduler
        cache = scheduler.kv_cache_manager
        self._allocations = patcher.switch(cache, "allocate_slots", after=self._on_allocation)
        for queue in vars(scheduler).values():
            if isinstance(queue, type(scheduler.waiting)):
                patcher.wrap(queue, "peek_request", after=self._on_look)

    def why_blocked(self, output: Any, running: int) -> str:
        """Just after a `schedule` that left requests waiting, and before `reset`."""
        scheduler, scheduled = self._scheduler, output.num_scheduled_tokens
        if output.preempted_req_ids or self._was_refused:
            return "kv_full"
        slots = getattr(scheduler, "max_num_active_reqs", scheduler.max_num_running_reqs)
        if running + scheduler.num_waiting_for_streaming_input >= slots:
            return "batch_full"
        budget_left = scheduler.max_num_scheduled_tokens - output.total_num_scheduled_tokens
        if budget_left <= scheduler.num_spec_tokens:
            return "token_budget"
        if (last := self.last_seen) is None or last.request_id in scheduled:
            # It stopped before it reached one. A pipeline's step has only a part of the budget.
            prompts = (scheduler.requests[key] for key in scheduled)
            is_cut = any(one.num_computed_tokens < one.num_prompt_tokens for one in prompts)
            return "token_budget" if is_cut else "other"
        if last.status.name not in ("WAITING", "PREEMPTED"):  # for a grammar, or for its blocks
            return "other"
        # A prompt that cannot be cut, or only at a block's end, needs that much of the budget.
        is_chunked = scheduler.scheduler_config.enable_chunked_prefill
        least = min(last.num_tokens, scheduler.block_size) if is_chunked else last.num_tokens
        return "token_budget" if least > budget_left else "other"

    def reset(self) -> None:
        self.last_seen, self._was_refused = None, False
        self._allocations.turn(False)

    def _on_look(self, request: Any) -> None:
        self._allocations.turn(True)
        self.last_seen = request

    def _on_allocation(self, blocks: Any, *_: Any, **__: Any) -> None:
        self._was_refused |= blocks is None
