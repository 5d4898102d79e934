"""What the server has seen of a response, as far as anything is derived from it."""

import msgspec

from inferpulse.schema.codes import FinishReason, StopCondition, Unparsed
from inferpulse.schema.intervals import Intervals
from inferpulse.schema.kinds.request import Fault


class SeenResponse(msgspec.Struct, array_like=True, gc=False):
    """`ParsedResponse` says what each field means."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    response_id: str | None = None
    model: str | None = None
    chunks_counted: int = 0
    finish_reason: FinishReason | None = None
    stop_condition: StopCondition | None = None
    context_exhausted: bool = False
    chunks: int = 0
    first_chunk_at: float | None = None
    last_chunk_at: float = 0.0
    longest_gap_s: float = 0.0
    long_gaps: Intervals = ()
    sending_since: float | None = None
    slow_sends: Intervals = ()
    error_code: int | None = None
    fault: Fault | None = None
    unparsed: Unparsed | None = None
    # A choice that is still open has given no usage, so the running counts are short.
    lacks_a_choice: bool = False
