"""Which requests a question is about."""

import base64
from typing import NamedTuple, Self

import msgspec

from inferpulse.schema.text import clean_name
from inferpulse.schema.timeline import Timeline

# In microseconds: the end of a range that has none.
NO_LIMIT = 2**62
MAX_LISTED = 1000


class Selection(msgspec.Struct, kw_only=True):
    """Requests that were received from `since` and before `until`, in Unix seconds."""

    since: float | None = None
    until: float | None = None
    tenant: str | None = None
    # A node's name or id.
    node: str | None = None

    def __post_init__(self) -> None:
        self.tenant = self.tenant and clean_name(self.tenant)  # as it was kept

    @property
    def has_range(self) -> bool:
        return self.since is not None or self.until is not None

    @property
    def microseconds(self) -> range:
        start = -NO_LIMIT if self.since is None else round(self.since * 1e6)
        return range(start, NO_LIMIT if self.until is None else round(self.until * 1e6))

    def covers(self, time: float | None) -> bool:
        return round((time or 0) * 1e6) in self.microseconds

    def matches(self, timeline: Timeline) -> bool:
        """For the one record that a lookup has found."""
        return self.covers(timeline.received_at) and self.tenant in (None, timeline.tenant)


class Position(NamedTuple):
    """A request's place in a list, in which the largest comes first."""

    # Its duration in a list of the slowest, and otherwise its time of receipt.
    key: int
    received_at: int
    seq: int
    id: str

    def as_text(self) -> str:
        return base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode().rstrip("=")

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            found = msgspec.msgpack.decode(base64.urlsafe_b64decode(f"{text}=="), type=cls)
        except ValueError:
            found = None
        if found is None or max(map(abs, found[:3])) > NO_LIMIT:
            raise ValueError("the `next` of an earlier answer")
        return found


class Search(Selection, kw_only=True):
    limit: int
    ids: frozenset[str] = frozenset()
    # Our id, the caller's or the response's.
    any_id: str | None = None
    outcomes: frozenset[str] = frozenset()
    model: str | None = None
    client_id: str | None = None
    session: str | None = None
    min_duration: float = 0.0
    slowest_first: bool = False
    after: Position | None = None


def search_in(selection: Selection, **more: object) -> Search:
    return msgspec.structs.replace(Search(**msgspec.structs.asdict(selection), limit=1), **more)
