"""The envelope that every event travels in."""

from typing import Any

import msgspec

from inferpulse.events.codes import Source

SCHEMA_VERSION = 1


class Event(msgspec.Struct, frozen=True, gc=False):
    """One fact. `data` is shared between all readers of the event: do not change it."""

    v: int
    instance: str
    seq: int
    time: float
    kind: str
    family: str
    source: Source
    request_id: str | None
    data: dict[str, Any]
