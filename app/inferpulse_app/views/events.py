"""An event, or a gap in the stream, on one line."""

import json
import re
from typing import Any

from rich.text import Text

from inferpulse_app.records.schema import Event, Gap
from inferpulse_app.views import values
from inferpulse_app.views.lines import Part, labelled, line

_ERROR_KINDS = re.compile(r"fail|error|timed_out|lost|unavailable|out_of_memory|violation")
_WARNING_KINDS = re.compile(
    r"cancel|reject|degraded|warning_raised|drain|trim|pressure_crossed|dropped"
)
_GAPS = {
    "expired": "some events are older than what the node keeps",
    "restarted": "the node restarted, so its last events may be missing",
    "worker_gone": "one of the node's workers is gone, so its last events may be missing",
    "slow_reader": "this reader was too slow",
}


def event_line(event: Event, when: str, *, with_id: bool = True) -> Text:
    kind = event.kind
    style = (
        "red" if _ERROR_KINDS.search(kind) else "yellow" if _WARNING_KINDS.search(kind) else "bold"
    )
    parts: list[Part] = [(event.request_id, "cyan"), " "] if with_id and event.request_id else []
    parts.append((kind, "green" if kind == "request_completed" else style))
    # `reason` comes first. Null means unknown, and is left out.
    for name, value in sorted(event.data.items(), key=lambda item: item[0] != "reason"):
        if value is not None:
            parts += [(f" {name}=", "dim"), _value(value)]
    return labelled(when, *parts, width=0)


def gap_line(gap: Gap) -> Text:
    lost = "" if gap.lost is None else f" ({values.pluralize(gap.lost, 'event')} lost)"
    return line((f"-- gap: {_GAPS.get(gap.reason, gap.reason)}{lost} --", "bold yellow"))


def _value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}".rstrip("0").rstrip(".") if abs(value) >= 0.01 else f"{value:.2g}"
    if isinstance(value, str) and re.fullmatch(r'[^\s"=]+', value):
        return value
    # Quoted, so that a client's text cannot pass for further fields.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
