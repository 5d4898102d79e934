"""A time as a route or a command takes it: a range that history can use, or one clear error."""

import math
from collections.abc import Iterator
from contextlib import suppress

from fuzz.targets import take_header, with_header
from inferpulse.companion.store.query.selection import NO_LIMIT, Selection
from inferpulse.parsing.times import parse_time
from inferpulse_app.commands.time_range import parse_filter
from inferpulse_app.exits import CommandError

MAX_INPUT_BYTES = 80
_NOW = 1_772_366_400.0
_TYPED = (
    *("2026-03-01T12:00:00.5+01:00", "20260301", "1772366400", "1e9", "1h30m ago", "2w"),
    *("yesterday 10pm", "02-28 23:59:59 utc", "9999-12-31T23:59-23:59", "0001-01-01", "now"),
)


def seeds() -> Iterator[bytes]:
    return (with_header(f"{since}|{until}".encode()) for since in _TYPED for until in _TYPED[::5])


def check(data: bytes) -> None:
    since, _, until = take_header(data)[1].decode(errors="surrogateescape").partition("|")
    try:
        moment = parse_time(since, _NOW)
    except ValueError as error:
        why = str(error)
        assert "Unix seconds" in why, why
    else:
        assert math.isfinite(moment)
        assert abs(Selection(since=moment).microseconds.start) < NO_LIMIT
    with suppress(CommandError):
        parse_filter(since or None, until or None, None, now=_NOW)
