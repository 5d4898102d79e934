"""An event as replay and timelines keep it. Most are never read, so no `Event` is kept."""

from typing import Any

import msgspec
from msgspec.structs import asdict

from inferpulse.schema.codes import Source
from inferpulse.schema.event import SCHEMA_VERSION, Event
from inferpulse.schema.payload import Kind, Payload

# A payload is far smaller than its dict, and does not count towards the next garbage collection.
Data = Payload | dict[str, Any]


class Published(msgspec.Struct, gc=False):
    instance: str
    seq: int
    time: float
    kind: Kind
    source: Source
    request_id: str | None
    data: Data

    def to_event(self) -> Event:
        kind, data = self.kind, self.data
        return Event(
            SCHEMA_VERSION,
            self.instance,
            self.seq,
            self.time,
            kind.name,
            kind.family,
            self.source,
            self.request_id,
            data if isinstance(data, dict) else asdict(data),
        )
