"""One choice or prompt inside an engine."""

from enum import Enum, auto

import msgspec

from inferpulse.schema.codes import FinishReason
from inferpulse.schema.intervals import Intervals


class Stage(Enum):
    NEW = auto()
    QUEUED = auto()
    PREFILL = auto()
    DECODE = auto()
    DONE = auto()


class Sequence(msgspec.Struct, gc=False):
    index: int
    # Choices that answer the same prompt share this number, and count its tokens once.
    prompt: int
    stage: Stage = Stage.NEW
    # The engine gave up on it. Its last event comes with the request's outcome, which says why.
    aborted: bool = False
    # Set from a preemption until new work is done; the engine recomputes after it resumes.
    preempted: bool = False
    resumed: bool = False

    ahead: int | None = None
    # Those that came later, and went before it.
    overtaken_by: int = 0
    preemptions: int = 0
    preempted_at_kv_usage: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    computed_tokens: int | None = None
    # Its whole prompt has been computed or reused.
    is_prefilled: bool = False
    output_tokens: int = 0
    # The output count at which the context window is nearly used up; 0 once said, or unknown.
    context_warning_at: int = 0

    first_token_at: float = 0.0
    last_token_at: float = 0.0
    longest_gap_s: float = 0.0
    long_gaps: Intervals = ()
    ended_at: float | None = None
    finish_reason: FinishReason | None = None
    media_items: int = 0
    media_started_at: float = 0.0

    @property
    def active(self) -> bool:
        return self.stage is not Stage.DONE and not self.aborted

    @property
    def time_per_token_s(self) -> float | None:
        if self.output_tokens < 2:
            return None
        return (self.last_token_at - self.first_token_at) / (self.output_tokens - 1)
