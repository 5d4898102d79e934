"""A point in time, as people type it."""

import re
from contextlib import suppress
from datetime import UTC, datetime, tzinfo

from inferpulse.parsing.values import parse_duration, unquote

_EXPECTED = (
    "ISO 8601 such as 2026-03-01T09:30Z, a month such as 2026-03 or last month, Unix seconds, "
    "or an age such as 2h (up to a year)"
)
_MONTHS_BACK = {"THIS MONTH": 0, "LAST MONTH": 1}
_MONTH = re.compile(r"([0-9]{4})-([0-9]{1,2})")
_YEAR_5138 = 1e11
_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?(E\+?[0-9]+)?")
_DATE_WITHOUT_DASHES = re.compile(r"20[0-9]{6}")
# In a URL, the + of an offset that nobody escaped has become a space.
_SPACE_BEFORE_OFFSET = re.compile(r"(:\d\d(?:[.,]\d+)?) \+?(\d\d(?::?\d\d)?)$")


def parse_time(text: str, now: float, zone: tzinfo | None = UTC) -> float:
    """Unix seconds. `zone` is for a time that names none, and `None` is the local one."""
    text = unquote(text).upper()
    if text == "NOW":
        return now
    if (back := _MONTHS_BACK.get(" ".join(re.split(r"[\s_-]+", text)))) is not None:
        today = datetime.fromtimestamp(now, zone)
        year, month = divmod(today.year * 12 + today.month - 1 - back, 12)
        text = f"{year}-{month + 1}"
    if named := _MONTH.fullmatch(text):
        text = f"{named[1]}-{named[2]:0>2}-01"
    if not _DATE_WITHOUT_DASHES.fullmatch(text):
        if _NUMBER.fullmatch(text):
            if float(text) >= _YEAR_5138:
                raise ValueError("Unix seconds, and this looks like milliseconds")
            return float(text)
        with suppress(ValueError):
            return now - parse_duration(text.removeprefix("-").removesuffix("AGO"))
    iso = _SPACE_BEFORE_OFFSET.sub(r"\1+\2", re.sub(r" ?(UTC|GMT)$", "Z", text))
    try:
        moment = datetime.fromisoformat(iso)
        return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(_EXPECTED) from None
