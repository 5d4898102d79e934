"""What an engine has said of itself, as opposed to its load or its requests."""

from typing import Literal

import msgspec

# Where an adapter's hooks sit. With "api", the start of prefill is learnt with the first token.
Hooks = Literal["scheduler", "api"]


class EngineFacts(msgspec.Struct, frozen=True):
    """The first part of `engine` in `/pulse/state`."""

    name: str | None = None
    version: str | None = None
    hooks: Hooks | None = None
    context_tokens: int | None = None
    block_size: int | None = None
    kv_capacity_tokens: int | None = None
    batch_slots: int | None = None


class EngineInfo:
    def __init__(self) -> None:
        self.facts = EngineFacts()
        # An engine has reported on this node, so it is expected to report on the next request.
        self.reports_requests = False
        self.finished_sequences = 0

    def describe(self, **facts: object) -> None:
        self.facts = msgspec.structs.replace(self.facts, **facts)

    def set_hooks(self, hooks: Hooks | None) -> None:
        self.describe(hooks=hooks)
        self.reports_requests = hooks is not None

    def note_finished_sequence(self) -> None:
        self.finished_sequences += 1

    def note_report(self) -> None:
        self.reports_requests = True
