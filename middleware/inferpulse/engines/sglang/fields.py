"""The fields of SGLang's classes that each group of hooks reads.

They are checked before anything is wrapped, so that a changed version is named at start-up and not
at its first request. The scheduler and the tokenizer manager set theirs in many methods, so those
are looked for on the live objects.
"""

from inferpulse.engines.patching import Fields

# In the HTTP process.

SEQUENCES: Fields = {
    "sglang.srt.managers.io_struct:TokenizedGenerateReqInput": (
        *("rid", "input_ids", "priority", "sampling_params"),
    ),
    "sglang.srt.managers.io_struct:BatchStrOutput": (
        *("rids", "finished_reasons", "completion_tokens"),
    ),
    "sglang.srt.managers.io_struct:AbortReq": ("rid", "finished_reason"),
    "sglang.srt.managers.tokenizer_manager:ReqState": ("dispatched",),
}
MANAGER = (
    *("rid_to_state", "tokenizer_ipc_name", "is_generation", "_result_dispatcher"),
    *("max_req_len", "max_req_input_len", "num_reserved_tokens"),
)

# In the scheduler.

STEPS: Fields = {
    "sglang.srt.managers.req:Req": (
        *("rid", "http_worker_ipc", "origin_input_ids", "output_ids", "finished_len", "finished"),
        *("cached_tokens_host", "cached_tokens_storage", "multimodal_inputs", "grammar"),
    ),
    "sglang.srt.managers.schedule_batch:ScheduleBatch": (
        *("reqs", "forward_mode", "forward_iter", "extend_lens", "prefix_lens", "batch_is_full"),
    ),
    "sglang.srt.disaggregation.decode:DecodePreallocQueue": ("queue", "retracted_queue"),
}
PREFIX_CACHE: Fields = {
    "sglang.srt.managers.req:Req": (
        *("input_embeds", "extra_key", "return_logprob", "logprob_start_len"),
    ),
}
CACHE_OF_SCHEDULER = ("is_hybrid_swa", "is_hybrid_ssm")
SCHEDULER = (
    *("running_batch", "waiting_queue", "grammar_manager", "request_retirer", "tree_cache"),
    *("pool_stats_observer", "req_to_token_pool", "weight_updater", "spec_algorithm"),
    *("disaggregation_mode", "disagg_decode_prealloc_queue"),
)
