"""The states of a response on its way out."""

from enum import Enum, auto


class ResponseState(Enum):
    NOT_STARTED = auto()
    # The headers are sent, and the body may be of any length.
    OPEN = auto()
    # The headers gave the body's length, so nothing can be added to it.
    OPEN_FIXED_LENGTH = auto()
    # The dialect's end marker, or an error, has been handed to the server. Bytes may follow.
    ENDING = auto()
    # The last message has been handed to the server.
    COMPLETE = auto()
    # We answer in the app's place, and discard what it sends.
    TAKEN_OVER = auto()

    # Enum's own is written in Python, and every response would pay for it.
    __hash__ = object.__hash__


_S = ResponseState
# The states from which each can be entered. A response never goes back.
_ENTERED_FROM: dict[ResponseState, tuple[ResponseState, ...]] = {
    _S.OPEN: (_S.NOT_STARTED,),
    _S.OPEN_FIXED_LENGTH: (_S.NOT_STARTED,),
    _S.ENDING: (_S.OPEN, _S.OPEN_FIXED_LENGTH),
    _S.COMPLETE: (_S.NOT_STARTED, _S.OPEN, _S.OPEN_FIXED_LENGTH, _S.ENDING),
    _S.TAKEN_OVER: (_S.NOT_STARTED, _S.OPEN, _S.OPEN_FIXED_LENGTH, _S.ENDING, _S.COMPLETE),
}
# By the present state and the wanted one: the wanted one, or the present if that is not allowed.
NEXT = {
    (state, to): to if state in allowed else state
    for to, allowed in _ENTERED_FROM.items()
    for state in _S
}
