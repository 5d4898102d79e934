"""What a response's bytes have said so far. Its reader fills it in."""

from dataclasses import dataclass

from inferpulse.events.codes import FailReason, FinishReason, StopCondition, Unparsed
from inferpulse.events.kinds.request import Fault


# Not a msgspec struct, whose fields are slower to write: two of these are set for each chunk.
@dataclass(slots=True)
class ParsedResponse:
    response_id: str | None = None
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int = 0
    finish_reason: FinishReason | None = None
    stop_condition: StopCondition | None = None
    context_exhausted: bool = False

    # One bit for each choice's index.
    choices_seen: int = 0
    choices_ended: int = 0
    # The request's `n`.
    choices_requested: int = 1

    # Frames that hold output. Keep-alives and bookkeeping frames are not counted.
    chunks: int = 0
    first_chunk_at: float | None = None
    last_chunk_at: float = 0.0
    longest_gap_s: float = 0.0
    # Frames or chunks in a format that we cannot read, unless blank or a plain keep-alive.
    other_frames: int = 0

    ended: bool = False
    # Its format has no sign of one, as with embeddings and scores.
    has_no_ending: bool = False
    error: FailReason | None = None
    error_code: int | None = None
    # What the error itself says of that, if there is one.
    fault: Fault | None = None
    unparsed: Unparsed | None = None
