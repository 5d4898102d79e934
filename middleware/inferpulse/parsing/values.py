"""Setting values as people type them. Each parser's error says what is allowed."""

import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

_NUMBER_AND_UNIT = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)")
_SECONDS_PER_UNIT = {
    "ms": 0.001,
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 24 * 3600),
}
_BYTES_PER_UNIT = {
    **dict.fromkeys(("", "b"), 1),
    **{f"{unit}{end}": 1000**n for n, unit in enumerate("kmgt", 1) for end in ("", "b")},
    **{f"{unit}{end}": 1024**n for n, unit in enumerate("kmgt", 1) for end in ("i", "ib")},
}
MIN_SIZE_BYTES = 64 * 1024
_SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "y", "on"), True),
    **dict.fromkeys(("0", "false", "no", "n", "off"), False),
}
_NONE_WORDS = ("none", "null", "off")
MAX_DURATION_S = 365 * 24 * 3600


def unquote(text: str) -> str:
    """Strip the spaces and quotes that an env file or a manifest leaves around a value."""
    text = text.strip()
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "\"'":
        return text[1:-1].strip()
    return text


def parse_duration(value: object) -> float:
    seconds = math.nan
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str):
        seconds = _sum_of_parts(value.strip().lower())
    if not 0 <= seconds <= MAX_DURATION_S:
        raise ValueError("seconds, or a time with units such as 500ms, 30s or 1m30s, up to a year")
    return float(seconds)


def _sum_of_parts(text: str) -> float:
    """NaN unless it is one number, or numbers with ever smaller units, as in `1h 30m`."""
    parts = _NUMBER_AND_UNIT.findall(text)
    if not parts or _NUMBER_AND_UNIT.sub("", text).strip() or (len(parts) > 1 and not parts[-1][1]):
        return math.nan
    units = [_SECONDS_PER_UNIT.get(unit, math.nan) for _, unit in parts]
    if not all(larger > smaller for larger, smaller in itertools.pairwise(units)):
        return math.nan
    return sum(float(number) * unit for (number, _), unit in zip(parts, units, strict=True))


def is_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in _NONE_WORDS)


def parse_positive_duration(value: object) -> float:
    if (seconds := parse_duration(value)) == 0:
        raise ValueError("a duration above zero, such as 500ms, 30s or 2m")
    return seconds


def parse_switch(value: object) -> bool:
    try:
        return _SWITCH_WORDS[str(value).strip().lower()]
    except KeyError:
        raise ValueError("true or false (also 1/0, yes/no, on/off)") from None


def whole_number(lowest: int, highest: int | None = None) -> Callable[[object], int]:
    allowed = f"from {lowest} to {highest}" if highest else f"of {lowest} or more"

    def parse(value: object) -> int:
        digits = re.fullmatch(r"\+?(\d[\d_]{0,17})(\.0*)?", str(value).strip(), re.ASCII)
        number = int(digits[1].replace("_", "")) if digits else lowest - 1
        if number < lowest or (highest is not None and number > highest):
            raise ValueError(f"a whole number {allowed}")
        return number

    return parse


def parse_ratio(value: object) -> float:
    text = str(value).strip()
    try:
        ratio = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        ratio = math.nan
    if not 0 <= ratio <= 1:
        raise ValueError("a share from 0 to 1, or a percentage such as 90%")
    return ratio


def parse_size(value: object) -> int:
    match = _NUMBER_AND_UNIT.fullmatch(str(value).strip().lower())
    size = float(match[1]) * _BYTES_PER_UNIT.get(match[2], 0) if match else 0
    if not MIN_SIZE_BYTES <= size < 2**60:
        raise ValueError("bytes, or a number with a unit such as 500MB or 1GiB, from 64KiB up")
    return int(size)


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower().replace("-", "_")
        if word not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return word

    return parse


def parse_route(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"/[^\s?#]*", value):
        raise ValueError("a path that starts with / and has no spaces or query")
    return value.rstrip("/") or "/"


def parse_routes(value: object) -> tuple[object, ...]:
    """Each may follow a method, as in `GET /ask`."""
    if isinstance(value, str):  # a space would end the item
        value = re.sub(r"(?i)\b(GET|POST|PUT|PATCH)\s+(?=/)", r"\1:", value)
    return list_of(_parse_method_and_route)(value)


def _parse_method_and_route(value: object) -> str:
    found = re.fullmatch(r"(?i)(GET|POST|PUT|PATCH)[\s:]+(.*)", str(value))
    return f"{found[1].upper()} {parse_route(found[2])}" if found else parse_route(value)


def parse_token(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]+", value):
        raise ValueError("printable ASCII with no spaces, since it travels in a header")
    return value


def parse_folder(value: object) -> Path:
    if not isinstance(value, str | Path) or "\0" in str(value):
        raise ValueError("a folder's path")
    try:
        return Path(value).expanduser()
    except RuntimeError:
        raise ValueError("a folder's path; that home folder is not known") from None


def split_list(value: object) -> list[Any]:
    """Items from a collection, or from text: `a,b`, `a b` or `["a", "b"]`."""
    if isinstance(value, str):
        return [unquote(item) for item in re.split(r"[,\s]+", value.strip("[] ")) if item]
    return list(value) if isinstance(value, Iterable) else [value]


def parse_pairs(value: object) -> dict[Any, Any]:
    """From a mapping, or from text: `a=1,b=2` or a JSON object."""
    if isinstance(value, Mapping):
        return dict(value)
    if is_none(value):
        return {}
    text = str(value).strip()
    if text.startswith("{"):
        try:
            return dict(json.loads(text))
        except RecursionError:
            raise ValueError("a JSON object that is not nested") from None
    pairs = [item.partition("=") for item in text.split(",") if item.strip()]
    if not all(key.strip() and sign for key, sign, _ in pairs):
        raise ValueError("pairs such as a=1,b=2")
    return {unquote(key): unquote(item) for key, _, item in pairs}


def list_of(parse: Callable[[object], object]) -> Callable[[object], tuple[object, ...]]:
    return lambda value: () if is_none(value) else tuple(map(parse, split_list(value)))
