"""What the node needs from a request that is being served, whatever carries it."""

from enum import Enum, auto
from typing import Protocol

from inferpulse.schema.codes import TimeoutReason


class StreamActivity(Enum):
    # It made progress, as the wire shows or as the engine reports.
    ADVANCED = auto()
    ENGINE_ADVANCED = auto()
    WAITING = auto()
    # Not a stream, not yet handed to the app, or held up by its own client.
    UNKNOWN = auto()


class OpenRequest(Protocol):
    """Its methods may be called from any thread."""

    def poll_activity(self) -> StreamActivity:
        """What happened since the last call."""

    def cut_off(self, reason: TimeoutReason) -> None: ...
