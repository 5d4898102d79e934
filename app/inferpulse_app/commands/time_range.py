"""`--since` and `--until`, as people type them. A time with no zone is local, as on the screens."""

import bisect
import itertools
import re
import time
from contextlib import suppress
from datetime import date, datetime, timedelta

from inferpulse.companion.store.query.selection import Selection
from inferpulse.parsing.times import parse_time
from inferpulse.parsing.values import unquote
from inferpulse.schema.usage import Calendar
from inferpulse_app.commands.common import parse_option
from inferpulse_app.exits import CommandError, Exit, print_error
from inferpulse_app.views.values import date_and_time

# The year 5138, which is as far as a node goes.
_LATEST = 1e11 - 1
# A smaller number is before 1973, so it was probably meant as an age.
_LIKELY_UNIX_TIME = 1e8
_WEEK_S = 7 * 86400
_DAYS_BACK = {"today": 0, "yesterday": 1}
_WEEKS = re.compile(r"-?(\d{1,2}) ?(?:w|weeks?)(?: ago)?")
_DAY_AND_CLOCK = re.compile(
    r"(?P<day>today|yesterday|\d\d-\d\d(?!\d))? ?"
    r"(?:(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?|(?= ?[ap]m)) ?(?P<half>[ap]m)?"
    r" ?(?P<zone>z|utc|gmt|[+-]\d\d(?::?\d\d)?)?)?"
)


def parse_filter(
    since: str | None, until: str | None, tenant: str | None, *, now: float
) -> Selection:
    """Ages count from one moment, so that every node is asked about the same range."""
    start = None if since is None else _parse("--since", since, now, None)
    end = None if until is None else _parse("--until", until, now, start)
    if start is not None and end is not None and start >= end:
        times = f"--since ({date_and_time(start)}) must be before --until ({date_and_time(end)})."
        raise CommandError(Exit.USAGE, times)
    return Selection(since=start, until=end, tenant=tenant)


def local_calendar(now: float) -> Calendar:
    """This machine's days. Before the last ten years, they have the offset of that time."""

    def offset_at(at: int) -> int:
        return time.localtime(at).tm_gmtoff

    weeks = range(int(now) - 522 * _WEEK_S, int(now) + 2 * _WEEK_S, _WEEK_S)
    offsets = [(0, offset_at(weeks[0]))]
    for start, end in itertools.pairwise(weeks):
        if (offset := offset_at(end)) != offsets[-1][1]:
            passed = bisect.bisect(range(start, end), False, key=lambda t: offset_at(t) == offset)
            offsets.append((start + passed, offset))
    return Calendar(tuple(offsets))


def _parse(option: str, text: str, now: float, after: float | None) -> float:
    words = " ".join(unquote(text).lower().split())
    moment = parse_option(option, text, lambda _: _moment(_with_offset(words), now, after))
    if words.isdigit() and 0 < moment < _LIKELY_UNIX_TIME:
        print_error(f"{option} {words} is Unix seconds. An age needs a unit, as in {words}m.")
    return min(max(moment, 0), _LATEST)


def _moment(words: str, now: float, after: float | None) -> float:
    if weeks := _WEEKS.fullmatch(words):
        return parse_time(f"{7 * int(weeks[1])}d", now)
    if not words or (parts := _DAY_AND_CLOCK.fullmatch(words)) is None:
        return parse_time(words, now, None)
    hour = int(parts["hour"] or 0)
    if parts["half"] and 1 <= hour <= 12:
        hour = hour % 12 + (12 if parts["half"] == "pm" else 0)
    clock = f"{hour:02}{parts['rest'] or ':00'}{parts['zone'] or ''}"

    def on(day: date | str) -> float:
        return parse_time(f"{day}T{clock}", now, None)

    today = datetime.fromtimestamp(now).date()
    if parts["day"] in _DAYS_BACK:
        return on(today - timedelta(_DAYS_BACK[parts["day"]]))
    if parts["day"]:  # as the lists print it, with no year
        with suppress(ValueError):
            if (moment := on(f"{today.year}-{parts['day']}")) <= now:
                return moment
        return on(f"{today.year - 1}-{parts['day']}")
    # A time of day is the first after `after`, or else the latest that has passed.
    near = today if after is None else datetime.fromtimestamp(after).date()
    moments = [on(near + timedelta(days)) for days in range(-2, 3)]
    if after is None:
        return max(moment for moment in moments if moment <= now)
    return min(moment for moment in moments if moment > after)


def _with_offset(words: str) -> str:
    """The screens print the local zone's name, so a time that is copied from one has it."""
    for name, seconds_west in zip(time.tzname, (time.timezone, time.altzone), strict=True):
        if name.isalpha() and words.endswith(f" {name.lower()}"):
            hours, minutes = divmod(abs(seconds_west) // 60, 60)
            offset = f"{'-' if seconds_west > 0 else '+'}{hours:02}:{minutes:02}"
            return f"{words[: -len(name) - 1]}{offset}"
    return words
