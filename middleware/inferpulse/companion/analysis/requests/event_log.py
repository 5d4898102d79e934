"""The events that a request's timeline keeps: a fixed number, however long the request runs."""

import msgspec

from inferpulse.companion.events.published import Published
from inferpulse.schema.payload import Kind

MAX_EVENTS = 128
# The ends of phases are kept for longer, since many choices give many of them.
MAX_EVENTS_WITH_ENDINGS = 512
MAX_PROGRESS_EVENTS = 8


class EventLog(msgspec.Struct, gc=False):
    kept: list[Published] = []
    omitted: int = 0
    latest_at: float = 0.0
    _progress_kept: int = 0

    def add(self, event: Published) -> None:
        kind = event.kind
        if kind.delivery == "progress":
            if self._progress_kept < MAX_PROGRESS_EVENTS:
                self._progress_kept += 1
            else:
                self._drop_latest(kind.name)
        elif len(self.kept) >= MAX_EVENTS and not _kept_past_limit(kind, len(self.kept)):
            self.omitted += 1
            return
        self.kept.append(event)

    def _drop_latest(self, name: str) -> None:
        """Make room for newer progress, but keep the first of its kind."""
        positions = [place for place, event in enumerate(self.kept) if event.kind.name == name]
        if len(positions) > 1:
            del self.kept[positions[-1]]
            self.omitted += 1


def _kept_past_limit(kind: Kind, count: int) -> bool:
    if kind.delivery == "terminal":
        return kind.family == "request" or count < MAX_EVENTS_WITH_ENDINGS
    return kind.name == "first_token_produced"
