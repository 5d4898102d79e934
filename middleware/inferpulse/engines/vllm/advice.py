"""The vLLM flag that would shorten each kind of delay, with its present value."""

from typing import Any

_SUGGESTED_CHUNK = 512


def advice_for(config: Any) -> dict[Any, str]:
    scheduler = config.scheduler_config
    room = "Give the KV cache more room, with --gpu-memory-utilization or --kv-cache-dtype fp8"
    more_kv = f"{room}, or add a replica."
    return {
        "other_prefill": _for_prefill(scheduler),
        "batch_full": f"Raise --max-num-seqs (now {scheduler.max_num_seqs}), or add a replica.",
        "kv_full": more_kv,
        "cache_evicted": f"{room}. `inferpulse cache` says how much would be enough.",
        "preempted": more_kv,
        "server_busy": "Raise --api-server-count, or give the API server more CPU.",
    }


def _for_prefill(scheduler: Any) -> str:
    budget = f"--max-num-batched-tokens (now {scheduler.max_num_batched_tokens})"
    if not scheduler.enable_chunked_prefill:
        return f"Set --enable-chunked-prefill, if the model allows it, and lower {budget}."
    threshold = scheduler.long_prefill_token_threshold
    chunk = f"Set --long-prefill-token-threshold (now off), for example to {_SUGGESTED_CHUNK}"
    if threshold:
        chunk = f"Lower --long-prefill-token-threshold (now {threshold})"
    elif scheduler.max_num_batched_tokens <= _SUGGESTED_CHUNK:
        chunk = "Set --long-prefill-token-threshold (now off) below the step's budget"
    return f"{chunk}, or lower {budget}, so that a long prompt takes less of each step."
