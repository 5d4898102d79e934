"""The node's own events, as they are read from history."""

from typing import Any

import msgspec

from inferpulse.schema.event import Event

# Each worker of a node publishes the node's events.
_SAME_EVENT_S = 2.0


def decode_event(text: str) -> Event:
    return msgspec.json.decode(text, type=Event)


def without_repeats(events: list[Event]) -> list[dict[str, Any]]:
    """Oldest first."""
    kept, latest = [], dict[bytes, Event]()
    for event in sorted(events, key=lambda event: (event.time, event.seq)):
        key = msgspec.json.encode((event.kind, event.data))
        before = latest.get(key, event)
        if before.instance == event.instance or event.time - before.time > _SAME_EVENT_S:
            kept.append(msgspec.structs.asdict(event))
            latest[key] = event
    return kept
