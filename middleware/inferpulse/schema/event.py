"""The envelope that every event travels in."""

from dataclasses import dataclass
from typing import Any

import msgspec

from inferpulse.schema.codes import Source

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


@dataclass(frozen=True, slots=True)
class Filter:
    """An empty set lets everything through; an event must pass all three."""

    kinds: frozenset[str] = frozenset()
    families: frozenset[str] = frozenset()
    request_ids: frozenset[str] = frozenset()

    def accepts(self, event: Event) -> bool:
        return (
            (not self.kinds or event.kind in self.kinds)
            and (not self.families or event.family in self.families)
            and (not self.request_ids or event.request_id in self.request_ids)
        )
