"""Two runs side by side: whether steps became slower, what changed, and the load on each."""

from collections.abc import Callable, Iterator
from typing import Any

from rich.text import Text

from inferpulse_app.views import values
from inferpulse_app.views.lines import Part, heading, line, table

_ROWS: dict[str, Callable[[dict[str, Any]], str]] = {
    "run": lambda side: ", ".join(run["node_id"] or "?" for run in side["runs"][-3:]),
    "from": lambda side: values.time_of_day(side["since"]),
    "until": lambda side: values.time_of_day(side["until"]),
    "requests": lambda side: values.count(side["requests"]),
    "requests a second": lambda side: _decimal(side["requests_per_s"]),
    "mean batch": lambda side: _decimal(side["mean_batch"]),
    "on target": lambda side: values.percent(side["attainment"]),
    "first token, p50": lambda side: values.seconds(side["ttft_s"]["p50"]),
    "first token, p90": lambda side: values.seconds(side["ttft_s"]["p90"]),
    "per token, p50": lambda side: values.seconds(side["time_per_output_token_s"]["p50"]),
    "total time, p50": lambda side: values.seconds(side["duration_s"]["p50"]),
}


def comparison_lines(answer: dict[str, Any]) -> Iterator[Text]:
    """`answer` is as `--json` prints it."""
    yield line((_opening(answer["verdict"], answer["step_time_ratio"]), "bold"))
    yield from (line((note, "yellow")) for note in answer["notes"])
    if changed := answer["changed"]:
        yield from heading("Changed")
        rows = [[name, _text(one["before"]), _text(one["after"])] for name, one in changed.items()]
        yield from table(("", "EARLIER", "LATER"), rows, "<<<")
    elif changed is not None:
        yield from heading("Changed", "no recorded flag, variable, setting or version")
    yield from heading("Load and latency")
    sides: list[list[Part]] = [
        [name, show(answer["earlier"]), show(answer["later"])] for name, show in _ROWS.items()
    ]
    yield from table(("", "EARLIER", "LATER"), sides, "<>>")


def _opening(verdicts: dict[str, str | None], ratios: dict[str, float | None]) -> str:
    if not (known := {kind: ratio for kind, ratio in ratios.items() if ratio is not None}):
        return "Whether the engine became slower is not known."
    found = {verdict for verdict in verdicts.values() if verdict in ("slower", "faster")}
    verdict = "slower in part" if len(found) > 1 else next(iter(found), "about as fast as before")
    parts = (f"{kind} steps take {ratio:.2f} times as long" for kind, ratio in known.items())
    return f"The engine is {verdict}: for the same make-up, {', and '.join(parts)}."


def _decimal(value: float | None) -> str:
    return values.UNKNOWN if value is None else f"{value:.{2 if value < 1 else 1}f}"


def _text(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return (
        "not set"
        if value is None
        else str(value).lower()
        if isinstance(value, bool)
        else str(value)
    )
