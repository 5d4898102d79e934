"""What an engine has said of itself, and the words in which it reports its work."""

from collections.abc import Hashable
from typing import Literal, NamedTuple

import msgspec

from inferpulse.schema.codes import FinishReason, StopCondition

# Where an adapter's hooks sit. With "api", the start of prefill is learnt with the first token.
Hooks = Literal["scheduler", "api"]
# `media` is a prompt with images or audio to encode, whose cost its tokens do not show.
TokenKind = Literal["decode", "prefill", "media"]
# Why requests were left waiting when a step was scheduled. `other` is any reason that is not known.
Blocked = Literal["batch_full", "kv_full", "token_budget", "other"]
# A sequence's key, its new tokens in the step, the tokens cached before it, and what they are.
Change = tuple[Hashable, int, int, TokenKind]

# A request's first sequences have events and phases. The later ones are only counted.
MAX_SEQUENCES = 256
MAX_UNLISTED_SEQUENCES = 65_536

# What engines call their endings, in our codes. `abort` and `error` are failures, not endings.
FINISH_REASONS: dict[str, tuple[FinishReason, StopCondition | None]] = {
    "stop": ("stop", None),
    "eos": ("stop", "end_of_sequence"),
    "end_of_sequence": ("stop", "end_of_sequence"),
    "stop_string": ("stop", "stop_string"),
    "stop_token": ("stop", "stop_token"),
    "tool_call": ("tool_calls", "tool_call"),
    "tool_calls": ("tool_calls", "tool_call"),
    "length": ("length", None),
    "content_filter": ("content_filter", None),
}


class Load(NamedTuple):
    running: int | None = None
    waiting: int | None = None
    kv_usage: float | None = None


class EngineFacts(msgspec.Struct, frozen=True):
    """The first part of `engine` in `/pulse/state`."""

    name: str | None = None
    version: str | None = None
    hooks: Hooks | None = None
    # Set where the hooks are in the scheduler only: we stand before `rust`, or the engine is alone.
    front_end: Literal["rust", "unseen"] | None = None
    context_tokens: int | None = None
    block_size: int | None = None
    kv_capacity_tokens: int | None = None
    batch_slots: int | None = None


class EngineInfo:
    """One worker's knowledge of its engine."""

    def __init__(self) -> None:
        self.facts = EngineFacts()
        # An engine has reported on this node, so it is expected to report on the next request.
        self.reports_requests = False

    def describe(self, facts: EngineFacts) -> None:
        if facts.hooks != self.facts.hooks:
            self.reports_requests = facts.hooks is not None
        self.facts = facts
