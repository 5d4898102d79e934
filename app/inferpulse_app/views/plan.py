"""A plan: one sentence, the backtest, the prediction, and what would help."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from inferpulse_app.views import values
from inferpulse_app.views.lines import Part, heading, labelled, line, table

MAX_TENANTS = 10
_COLUMNS = {
    "FIRST TOKEN": ("ttft_s", ("p50", "p90", "p99")),
    "PER TOKEN": ("time_per_output_token_s", ("p50", "p99")),
    "TOTAL": ("duration_s", ("p50", "p99")),
}
_HEADER = (
    *("", "ON TARGET", "REFUSED"),
    *(
        f"{title} {name}" if name == names[0] else name
        for title, (_, names) in _COLUMNS.items()
        for name in names
    ),
)


def plan_lines(answer: dict[str, Any], changes: Sequence[str]) -> Iterator[Text]:
    """`answer` is as `--json` prints it."""
    yield line((_opening(answer, changes), "bold"))
    yield from (line((note, "yellow")) for note in answer["notes"])
    backtest, requests = (
        answer["backtest"],
        values.pluralize(answer["range"]["requests"], "request"),
    )
    yield from heading("Backtest", f"{requests} of {_period(answer['range'])}")
    yield from _table([("recorded", backtest["actual"]), ("replayed", backtest["predicted"])])
    if (predicted := answer["predicted"]) is not None:
        about = [f"at {_times(answer['scale'])} times the traffic", *changes]
        about += [f"on {answer['replicas']} replicas"] * (answer["replicas"] > 1)
        yield from heading("Prediction", ", ".join(about))
        tenants = [(one["tenant"] or "no tenant", one) for one in predicted["tenants"]]
        yield from _table([("all", predicted), *(tenants[:MAX_TENANTS] if tenants[1:] else ())])
    if suggestions := answer["suggestions"]:
        yield line()
    for place, one in enumerate(suggestions):
        load = "" if one["scale"] == 1 else f"at {_times(one['scale'])} times the traffic, "
        yield labelled("" if place else "To help", f"{one['text']}: {load}{one['effect']}.")


def _opening(answer: dict[str, Any], changes: Sequence[str]) -> str:
    limit, count = answer["max_scale"], answer["replicas"]
    who = "this node" if count == 1 else f"{count} replicas"
    start = f"With {' and '.join(changes)}, {who}" if changes else who.capitalize()
    if limit["estimate"] is None:
        return f"How much traffic {who} can take is not known."
    stretch = (
        "the busiest traffic, that of" if limit["range"] != answer["range"] else "the traffic of"
    )
    traffic, share = f"{stretch} {_period(limit['range'])}", f"{answer['attainment'] * 100:g}%"
    if not limit["estimate"]:
        return f"{start} cannot keep {share} of {traffic} on target, however slowly it comes."
    spread = f"between {_times(limit['low'])} and {_times(limit['high'])}"
    who_misses = (
        f"{limit['tenant']} misses its target" if limit["tenant"] else "it misses its target"
    )
    ending = (
        f"before {who_misses}" if count == 1 or limit["tenant"] else "before targets are missed"
    )
    return f"{start} can take {_times(limit['estimate'])} times {traffic}, {spread}, {ending}."


def _times(scale: float) -> str:
    return f"{scale:.{2 if scale < 0.995 else 1 if scale < 9.95 else 0}f}"


def _period(period: dict[str, Any]) -> str:
    since, until = period["since"], period["until"]
    clock = "%H:%M:%S" if until - since < 600 else "%H:%M"
    first, last = time.localtime(since), time.localtime(until)
    day = "%a %d %b "
    ending = time.strftime(clock if first[:3] == last[:3] else day + clock, last)
    return f"{time.strftime(day + clock, first)} to {ending}"


def _table(rows: Sequence[tuple[str, dict[str, Any]]]) -> list[Text]:
    cells: list[list[Part]] = [
        [
            *(label, _share(one["attainment"]), values.count(one["refused"])),
            *(values.seconds(one[measure][p]) for measure, ps in _COLUMNS.values() for p in ps),
        ]
        for label, one in rows
    ]
    return table(_HEADER, cells, "<" + ">" * (len(_HEADER) - 1))


def _share(ratio: float | None) -> str:
    """Rounded down, so that one miss does not read as none."""
    return values.UNKNOWN if ratio is None else f"{math.floor(ratio * 1000 + 1e-6) / 10:g}%"
