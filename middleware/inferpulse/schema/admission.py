"""The rules by which admission holds or refuses a request, and the words for each."""

import msgspec


class Rule(msgspec.Struct, gc=False):
    """A rule that applied to a request: what it measured, and what it allows."""

    rule: str
    value: float
    limit: float

    def __post_init__(self) -> None:
        self.value, self.limit = round(self.value, 4), round(self.limit, 4)


class Refused(Rule):
    # As the client was told. A 504 has none.
    retry_after_s: int | None = None
    # What it was waiting for, if `rule` only ended the wait.
    held_by: Rule | None = None


_SENTENCES: dict[str, str] = {
    "max_concurrent": "{value:,.0f} running, and max_concurrent is {limit:,.0f}",
    "tenant_max_concurrent": (
        "its tenant has {value:,.0f} running, and a max_concurrent of {limit:,.0f}"
    ),
    "max_requests": "{value:,.0f} running, and the engine itself takes {limit:,.0f} at most",
    "max_kv_usage": "the KV cache is {value:.0%} full, and max_kv_usage is {limit:.0%}",
    # The engine could not start the request now.
    "slots": "{value:,.0f} sequences fill the engine's {limit:,.0f} slots",
    "kv_room": "the next request needs KV room for {value:,.0f} tokens, and {limit:,.0f} are free",
    "prompt_backlog": "the engine has {value:,.0f} prompt tokens to compute first",
    "engine_queue": "{value:,.0f} waiting in the engine's own queue",
    # Starting it would make another request miss its target.
    "kept_slots": "{value:,.0f} slots are free, and {limit:,.0f} are kept for a better priority",
    "kept_kv_room": (
        "KV room for {value:,.0f} tokens would be left, and a better priority is kept {limit:,.0f}"
    ),
    "kept_prompt_time": "prompts would take {value:.2f} s, and others can wait {limit:.2f} s",
    "long_prompt": "the next prompt takes {value:.2f} s, and a better priority has {limit:.2f} s",
    "kept_token_time": "streams would wait {value:.3f} s for a token, and can wait {limit:.3f} s",
    "kept_cache": (
        "the next request writes {value:,.0f} tokens, and more than {limit:,.0f} would evict a "
        "better priority's prefix"
    ),
    # It cannot wait any longer.
    "max_queue": "the queue is full, at {limit:,.0f}",
    "max_queued_bytes": "waiting bodies fill the {limit:,.0f} bytes of max_queued_bytes",
    "queue_timeout": "queue_timeout is {limit:g} s",
    "first_token_target": "its first token would take {value:.2f} s, and its target is {limit:g} s",
    "prefill_lease": "its prefill node keeps its prompt for little more than {limit:g} s",
    "starved": "later requests have been passing it for {limit:g} s",
}
_ADVICE: dict[str, str] = {
    "max_concurrent": "Raise max_concurrent or this tenant's priority, or add a replica.",
    "tenant_max_concurrent": "Raise this tenant's max_concurrent.",
    "max_kv_usage": "Raise max_kv_usage, give the engine a larger KV cache, or add a replica.",
    "max_requests": "Raise the engine's own limit on requests, or add a replica.",
    "max_queued_bytes": "Raise max_queued_bytes, or add a replica.",
    "slots": "Give the engine more batch slots, or add a replica.",
    "kv_room": "Give the engine a larger KV cache, or add a replica.",
    "long_prompt": "Have the engine prefill long prompts in smaller chunks.",
    "kept_cache": "Give the engine a larger KV cache. `inferpulse cache` says how much.",
}


def describe_rule(rule: Rule) -> str:
    words = _SENTENCES[rule.rule].format(value=rule.value, limit=rule.limit)
    held_by = rule.held_by if isinstance(rule, Refused) else None
    return words if held_by is None else f"{words}; {describe_rule(held_by)}"


def advice_for(rule: Rule) -> str:
    cause = rule.held_by or rule if isinstance(rule, Refused) else rule
    return _ADVICE.get(cause.rule, "Raise this tenant's priority, or add a replica.")
