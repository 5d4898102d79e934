"""When an answer is whole. A response that fails here is never `completed`.

A stream in a dialect needs that dialect's sign of an ending for every choice. A JSON document is
also whole without one, if it has output for every choice and does not say that more was to come. A
format with no such sign needs only a clean end, which for JSON means that its brackets close. On a
dialect's own route there must be an answer of some kind.
"""

from inferpulse.schema.codes import FailReason
from inferpulse.server.wire.parsed import ParsedResponse

# A choice with a higher index is not followed.
MAX_CHOICES = 4096


def note_choice(response: ParsedResponse, index: object, *, ended: bool) -> None:
    if type(index) is int and 0 <= index < MAX_CHOICES:
        response.choices_seen |= 1 << index
        if ended:
            response.choices_ended |= 1 << index


def is_whole(response: ParsedResponse, *, may_be_cut: bool) -> bool:
    """`may_be_cut` is for a stream that just stopped: further choices may have been to come.
    Otherwise the server has closed its answer, and is free to have ignored the request's `n`."""
    if response.choices_ended and response.choices_ended != response.choices_seen:
        return False
    if response.ended or (response.has_no_ending and not response.choices_seen):
        return True
    requested = response.choices_requested * response.prompts_requested
    if may_be_cut and 0 < response.choices_ended.bit_count() < requested:
        return False
    return response.finish_reason is not None


def fail_unfinished(response: ParsedResponse, *, answered: bool, broke_off: bool) -> None:
    """An answer that the server closed in good order may be how it treats some request, so only
    one that `broke_off` counts as the node's fault."""
    reason: FailReason = "stream_incomplete" if answered else "no_response"
    response.error = reason
    response.fault = "node" if broke_off else "unknown"
