"""What a response's bytes have said so far. Its reader fills it in."""

from dataclasses import dataclass

from inferpulse.events.codes import FailReason, FinishReason, StopCondition, Unparsed


# Not a msgspec struct, whose fields are slower to write: two of these are set for each chunk.
@dataclass(slots=True)
class ParsedResponse:
    response_id: str | None = None
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    finish_reason: FinishReason | None = None
    stop_condition: StopCondition | None = None
    context_exhausted: bool = False

    # Frames from the first real output on. Keep-alives and bookkeeping frames are not counted.
    chunks: int = 0
    first_chunk_at: float | None = None
    last_chunk_at: float = 0.0
    longest_gap_s: float = 0.0
    # All else but keep-alives: bookkeeping frames, and bytes that we cannot read.
    other_frames: int = 0

    ended: bool = False
    error: FailReason | None = None
    error_code: int | None = None
    unparsed: Unparsed | None = None
