"""Which of a request's delays mattered, and what would shorten each kind. An adapter gives its
engine's own settings instead."""

from inferpulse.companion.analysis.requests.costs import NOTABLE_DELAY_S, Costs
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.requests.targets import cause_of_miss
from inferpulse.schema.summary import NOTABLE_SHARE, PROMPT_ADVICE

ADVICE: dict[str, str] = {
    "other_prefill": "Have the engine prefill long prompts in smaller chunks.",
    "batch_full": "Give the engine more batch slots.",
    "kv_full": "Give the engine a larger KV cache, or add a replica.",
    "preempted": "Give the engine a larger KV cache, or set max_kv_usage.",
    "cache_evicted": "Give the engine a larger KV cache. `inferpulse cache` says how much.",
    "prompt_changed": PROMPT_ADVICE,
    "engine_pause": "See the engine's log at that time, and whether its process was short of CPU.",
    "server_busy": "Move blocking work off the event loop, or run more workers.",
    "garbage_collection": (
        "Call gc.freeze() once the app has started, so that collections are short."
    ),
    "gpu_throttled": "Check the card's cooling and its power limit.",
    "slow_client": "The client, or a proxy between, reads more slowly than the answer is made.",
}


def cause_worth_advice(record: Record, costs: Costs, now: float) -> str | None:
    """What made it miss its target. With no target, its largest loss, if that is a notable share
    of its time. One that has met its targets needs no advice."""
    largest = costs.delays[0] if costs.delays else None
    if record.met_targets is not None:
        cause = cause_of_miss(record, costs)
    else:
        losses = {"prompt_changed": record.changed_s}
        if largest is not None:
            losses[largest.cause] = sum(d.seconds for d in costs.delays if d.cause == largest.cause)
        cause = max(losses, key=losses.__getitem__)
        if losses[cause] < max(NOTABLE_DELAY_S, NOTABLE_SHARE * record.duration(now)):
            return None
    if largest is not None and cause == largest.cause and largest.is_garbage_collection:
        return "garbage_collection"
    return cause
