"""The stages that a request and its sequences go through, and the reports that move them on."""

from inferpulse.companion.analysis.requests.record import Record, RequestStage
from inferpulse.companion.analysis.requests.sequence import Sequence, Stage

# report: (the stages in which it may come, the stage that follows)
REQUEST: dict[str, tuple[tuple[RequestStage, ...], RequestStage]] = {
    "queued": ((RequestStage.RECEIVED,), RequestStage.QUEUED),
    "admitted": ((RequestStage.RECEIVED, RequestStage.QUEUED), RequestStage.ADMITTED),
    "execution_started": ((RequestStage.ADMITTED,), RequestStage.EXECUTING),
    "ended": (tuple(set(RequestStage) - {RequestStage.ENDED}), RequestStage.ENDED),
}

_WAITING = (Stage.NEW, Stage.QUEUED)
_RUNNING = (Stage.PREFILL, Stage.DECODE)

# The same for a sequence; `None` keeps its stage. An engine may skip stages.
SEQUENCE: dict[str, tuple[tuple[Stage, ...], Stage | None]] = {
    "queued": (_WAITING, Stage.QUEUED),
    "prefill_started": (_WAITING, Stage.PREFILL),
    "prefill_progress": ((Stage.PREFILL,), None),
    "preempted": (_RUNNING, None),
    "resumed": (_RUNNING, None),
    "tokens": (_WAITING + _RUNNING, Stage.DECODE),
    "finished": (_WAITING + _RUNNING, Stage.DONE),
}


def advance_request(record: Record, report: str) -> bool:
    """Returns false, and changes nothing, if the report may not come in this stage."""
    allowed, following = REQUEST[report]
    if record.stage not in allowed:
        return False
    record.stage = following
    return True


def sequence_allows(sequence: Sequence, report: str) -> bool:
    return sequence.stage in SEQUENCE[report][0]


def advance_sequence(sequence: Sequence, report: str) -> Stage:
    """Returns the stage that it was in."""
    before = sequence.stage
    sequence.stage = SEQUENCE[report][1] or before
    return before
