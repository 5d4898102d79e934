"""What a response's bytes have said so far. Its reader fills it in."""

from dataclasses import dataclass
from operator import attrgetter

from inferpulse.schema.codes import FailReason, FinishReason, StopCondition, Unparsed
from inferpulse.schema.intervals import (
    LONG_GAP_S,
    SLOW_SEND_S,
    Intervals,
    keeping_longest,
    keeping_total,
)
from inferpulse.schema.kinds.request import Fault
from inferpulse.schema.response import SeenResponse

_seen_fields = attrgetter(*SeenResponse.__struct_fields__[:-1])


@dataclass(slots=True)
class Usage:
    """Token counts as a server states them. The companion decides whether they are believed."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


# Not a msgspec struct, whose fields are slower to write: two of these are set for each chunk.
@dataclass(slots=True)
class ParsedResponse(Usage):
    response_id: str | None = None
    model: str | None = None
    cache_write_tokens: int = 0
    # By index, if the frames of single choices carry usage. The response's counts are the sums.
    choice_usage: dict[int, Usage] | None = None
    # One bit for each prompt that is in those sums.
    prompts_counted: int = 0
    # The value of `chunks` when the output count last changed.
    chunks_counted: int = 0
    finish_reason: FinishReason | None = None
    stop_condition: StopCondition | None = None
    context_exhausted: bool = False

    # One bit for each choice's index.
    choices_seen: int = 0
    choices_ended: int = 0
    # The request's `n`, and the number of its prompts.
    choices_requested: int = 1
    prompts_requested: int = 1

    # Frames that hold output. Keep-alives and bookkeeping frames are not counted.
    chunks: int = 0
    first_chunk_at: float | None = None
    last_chunk_at: float = 0.0
    longest_gap_s: float = 0.0
    long_gaps: Intervals = ()
    # When the send in progress began, and the earlier ones that waited for the client to read.
    sending_since: float | None = None
    slow_sends: Intervals = ()
    # Frames or chunks in a format that we cannot read, unless blank or a plain keep-alive.
    other_frames: int = 0

    ended: bool = False
    # Its format has no sign of one, as with embeddings and scores.
    has_no_ending: bool = False
    # Its status or its body says that the work was accepted, and is still to be done.
    is_receipt: bool = False
    error: FailReason | None = None
    error_code: int | None = None
    # What the error itself says of that, if there is one.
    fault: Fault | None = None
    unparsed: Unparsed | None = None

    def seen(self) -> SeenResponse:
        """A copy for the companion."""
        seen = SeenResponse(*_seen_fields(self))
        if self.choices_ended != self.choices_seen:
            counted = len(self.choice_usage or ()) or 1
            seen.lacks_a_choice = counted < self.choices_seen.bit_count()
        return seen

    def note_chunk(self, now: float) -> None:
        """A frame or a chunk that holds output."""
        if self.first_chunk_at is None:
            self.first_chunk_at = now
        elif (gap := now - self.last_chunk_at) >= LONG_GAP_S:
            self._note_long_gap(now)
        elif gap > self.longest_gap_s:
            self.longest_gap_s = gap
        self.last_chunk_at = now
        self.chunks += 1

    def _note_long_gap(self, now: float) -> None:
        self.longest_gap_s = max(self.longest_gap_s, now - self.last_chunk_at)
        start = max(self.last_chunk_at, self.slow_sends[-1][1] if self.slow_sends else 0)
        if now - start >= LONG_GAP_S:
            self.long_gaps = keeping_longest(self.long_gaps, start, now)

    def note_send(self, start: float, end: float) -> None:
        if end - start > SLOW_SEND_S:
            self.slow_sends = keeping_total(self.slow_sends, start, end)
