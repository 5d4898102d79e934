"""Numbers, times and codes as people read them. What is not known is `?`, never 0."""

import time

from inferpulse.companion.store.incident_summary import format_bytes

UNKNOWN = "?"
_STYLES = {
    **dict.fromkeys(("accepting", "completed", "ok"), "green"),
    **dict.fromkeys(
        ("starting", "degraded", "draining", "cancelled", "rejected", "warn"), "yellow"
    ),
    **dict.fromkeys(("unavailable", "stopped", "down", "failed", "timed_out", "fail"), "bold red"),
    **dict.fromkeys(("lost", "needs_reset", "unfinished"), "bold red"),
}


def styled_status(name: str | None) -> tuple[str, str]:
    """A status or an outcome, in its colour."""
    return name or UNKNOWN, _STYLES.get(name or "", "")


def count(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def pluralize(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(ratio: float | None) -> str:
    return UNKNOWN if ratio is None else f"{ratio:.0%}"


def seconds(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if value < 0.0995:
        return f"{value * 1000:.0f} ms" if value >= 0.001 else "<1 ms"
    return f"{value:.{2 if value < 0.995 else 1 if value < 99.95 else 0}f} s"


def age(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if value >= 2 * size:
            return f"{value // size:.0f} {unit}"
    return f"{max(value, 0):.0f} s"


def memory(used: int | None, total: int | None) -> str:
    sizes = [UNKNOWN if size is None else format_bytes(size) for size in (used, total)]
    return " of ".join(sizes)


def date_and_time(unix: float | None) -> str:
    return UNKNOWN if unix is None else time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(unix))


def time_of_day(unix: float | None, *, precise: bool = False) -> str:
    """With the day, unless it is today."""
    if unix is None:
        return UNKNOWN
    fraction = f".{int(unix % 1 * 1000):03}" if precise else ""
    then = time.localtime(unix)
    day = "" if then[:3] == time.localtime()[:3] else "%m-%d "
    return time.strftime(f"{day}%H:%M:%S", then) + fraction
