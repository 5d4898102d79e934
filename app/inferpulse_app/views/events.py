"""An event, or a gap in the stream, on one line."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from inferpulse.schema.timeline import SavedEvent
from inferpulse_app.records.schema import Gap
from inferpulse_app.views import values
from inferpulse_app.views.lines import Part, heading, labelled, line

_ERROR_KINDS = re.compile(r"fail|error|timed_out|lost|unavailable|out_of_memory|violation")
_WARNING_KINDS = re.compile(
    r"cancel|reject|degraded|warning_raised|drain|trim|pressure_crossed|dropped"
)
# `client_id` would be taken for who the caller is.
_FIELD_NAMES = {"client_id": "caller_request_id"}
_GAPS = {
    "expired": "some events are older than what the node keeps",
    "restarted": "the node restarted, so its last events may be missing",
    "worker_gone": "one of the node's workers is gone, so its last events may be missing",
    "slow_reader": "this reader was too slow",
}


def event_line(
    event: SavedEvent, when: str, *, node: str | None = None, with_id: bool = True
) -> Text:
    kind = event.kind
    style = (
        "red" if _ERROR_KINDS.search(kind) else "yellow" if _WARNING_KINDS.search(kind) else "bold"
    )
    parts: list[Part] = [(node, "magenta"), " "] if node else []
    parts += [(event.request_id, "cyan"), " "] if with_id and event.request_id else []
    parts.append((kind, "green" if kind == "request_completed" else style))
    # `reason` comes first. Null means unknown, and is left out.
    for name, value in sorted(event.data.items(), key=lambda item: item[0] != "reason"):
        if value is not None:
            parts += [(f" {_FIELD_NAMES.get(name, name)}=", "dim"), _value(value)]
    return labelled(when, *parts, width=0)


def event_section(title: str, events: Sequence[tuple[SavedEvent, str | None]]) -> Iterator[Text]:
    """Each event comes with the node to name, if any."""
    if events:
        yield from heading(title)
    for event, node in events:
        yield event_line(event, values.time_of_day(event.time, precise=True), node=node)


def gap_line(gap: Gap, node: str) -> Text:
    lost = "" if gap.lost is None else f" ({values.pluralize(gap.lost, 'event')} lost)"
    return line((f"-- gap: {_GAPS.get(gap.reason, gap.reason)}{lost}, on {node} --", "bold yellow"))


def _value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}".rstrip("0").rstrip(".") if abs(value) >= 0.01 else f"{value:.2g}"
    if isinstance(value, str) and re.fullmatch(r'[^\s"=]+', value):
        return value
    # Quoted, so that a client's text cannot pass for further fields.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
