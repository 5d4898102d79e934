"""The fields of vLLM's classes that each group of hooks reads.

They are checked before anything is wrapped, so that a changed version is named at start-up and not
at its first request. A field that is read with a default is not listed.
"""

from inferpulse.engines.patching import Fields

_PREFILL_STATS = ("num_prompt_tokens", "num_cached_tokens", "num_external_cached_tokens")

# In the API server.

SEQUENCES: Fields = {
    "vllm.v1.engine:EngineCoreRequest": ("request_id", "prompt_token_ids"),
    "vllm.v1.engine:EngineCoreOutput": (
        *("request_id", "new_token_ids", "events", "prefill_stats"),
        *("num_nans_in_logits", "finish_reason", "stop_reason"),
    ),
    "vllm.v1.engine:EngineCoreEvent": ("type", "timestamp"),
    "vllm.v1.engine.output_processor:OutputProcessor": ("request_states",),
    "vllm.v1.engine.output_processor:RequestState": ("request_id",),
    "vllm.v1.metrics.stats:PrefillStats": _PREFILL_STATS,
}
STATS: Fields = {
    "vllm.v1.metrics.stats:SchedulerStats": (
        "num_running_reqs",
        "num_waiting_reqs",
        "kv_cache_usage",
    ),
}

# In the engine core.

SCHEDULER: Fields = {
    "vllm.v1.engine:EngineCoreOutput": ("request_id", "new_token_ids", "kv_transfer_params"),
    "vllm.v1.engine:EngineCoreOutputs": ("outputs", "timestamp", "engine_index"),
    "vllm.v1.core.sched.scheduler:Scheduler": (
        *("requests", "connector", "ec_connector", "kv_cache_manager", "block_size"),
    ),
    "vllm.v1.core.kv_cache_manager:KVCacheManager": ("enable_caching", "usage"),
    "vllm.v1.core.sched.output:SchedulerOutput": (
        "scheduled_new_reqs",
        "num_scheduled_tokens",
        "total_num_scheduled_tokens",
        "scheduled_encoder_inputs",
    ),
    "vllm.v1.core.sched.output:NewRequestData": ("req_id", "num_computed_tokens"),
    "vllm.v1.request:Request": (
        *("request_id", "client_index", "prefill_stats", "is_finished", "num_prompt_tokens"),
        *("num_computed_tokens", "num_in_flight_tokens", "num_output_tokens", "status"),
    ),
    "vllm.v1.metrics.stats:PrefillStats": _PREFILL_STATS,
}
OUTPUTS: Fields = {
    "vllm.v1.engine:EngineCoreRequest": (
        *("request_id", "external_req_id", "prompt_token_ids", "priority", "arrival_time"),
        "lora_request",
    ),
    "vllm.v1.engine:EngineCoreOutput": (
        *("prefill_stats", "num_nans_in_logits", "finish_reason", "stop_reason"),
    ),
    "vllm.v1.core.sched.output:SchedulerOutput": ("finished_req_ids",),
}
STEP_LOG: Fields = {
    "vllm.v1.core.sched.scheduler:Scheduler": (
        *("running", "waiting", "num_waiting_for_streaming_input"),
        *("max_num_running_reqs", "max_num_scheduled_tokens", "num_spec_tokens"),
        "scheduler_config",
    ),
    "vllm.v1.core.kv_cache_manager:KVCacheManager": ("allocate_slots",),
    "vllm.v1.core.sched.output:SchedulerOutput": (
        *("finished_req_ids", "preempted_req_ids", "scheduled_spec_decode_tokens"),
    ),
    "vllm.v1.request:Request": ("num_tokens",),
}
PREFIX_CACHE: Fields = {
    "vllm.v1.core.kv_cache_manager:KVCacheManager": ("block_pool", "coordinator"),
    "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator": ("single_type_managers",),
    "vllm.v1.core.block_pool:BlockPool": (
        *("num_gpu_blocks", "get_num_free_blocks", "_maybe_evict_cached_block"),
    ),
    "vllm.v1.request:Request": (
        *("prompt_token_ids", "all_token_ids", "prompt_embeds", "mm_features"),
        *("cache_salt", "lora_request"),
    ),
}
KV_TRANSFERS: Fields = {
    "vllm.v1.outputs:ModelRunnerOutput": ("kv_connector_output",),
    "vllm.v1.core.sched.scheduler:Scheduler": ("recompute_kv_load_failures",),
    "vllm.v1.core.kv_cache_manager:KVCacheManager": ("get_block_ids",),
}
KV_CACHE_SIZE: Fields = {
    "vllm.v1.kv_cache_interface:KVCacheConfig": ("kv_cache_tensors", "num_blocks"),
    "vllm.v1.kv_cache_interface:KVCacheTensor": ("size",),
}
