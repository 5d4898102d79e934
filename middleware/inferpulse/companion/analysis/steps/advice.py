"""What would shorten each kind of delay. An adapter gives its engine's own settings instead."""

from inferpulse.schema.codes import DelayCause

ADVICE: dict[DelayCause, str] = {
    "other_prefill": "Have the engine prefill long prompts in smaller chunks.",
    "batch_full": "Give the engine more batch slots.",
    "kv_full": "Give the engine a larger KV cache, or run fewer requests at once.",
    "preempted": "Give the engine a larger KV cache, or set max_kv_usage.",
    "admission": "Raise max_concurrent or this tenant's priority, or add a replica.",
    "engine_pause": "See the engine's log at that time, and whether its process was short of CPU.",
    "server_busy": "Move blocking work off the event loop, or run more workers.",
    "gpu_throttled": "Check the card's cooling and its power limit.",
    "slow_client": "The client, or a proxy between, reads more slowly than the answer is made.",
}
FOR_GARBAGE_COLLECTION = "Call gc.freeze() once the app has started, so that collections are short."
