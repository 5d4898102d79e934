"""A table of usage, by any of its dimensions. Tables from anywhere merge into one."""

import bisect
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta, timezone
from typing import Any, NamedTuple, Self

from msgspec import UNSET, Struct, UnsetType

from inferpulse.schema.timeline import Count, Number

DIMENSIONS = ("tenant", "model", "day", "month", "outcome", "node")
# An engine's idle time has only these.
IDLE_DIMENSIONS = ("day", "month", "node")
AMOUNTS = (
    *("requests", "input_tokens", "output_tokens", "cached_tokens"),
    *("gpu_seconds", "energy_joules", "uncounted_requests"),
)
_EPOCH = datetime.fromtimestamp(0, UTC)
# In a URL, a + that nobody escaped has become a space.
_OFFSET = re.compile(r"(?:(\d{1,11})=)? ?([+-]?)([01]\d):?([0-5]\d)")


class Group(Struct, kw_only=True, gc=False):
    """A row has only the dimensions that were asked for."""

    tenant: str | UnsetType | None = UNSET
    model: str | UnsetType | None = UNSET
    day: str | UnsetType | None = UNSET
    month: str | UnsetType | None = UNSET
    outcome: str | UnsetType | None = UNSET
    node: str | UnsetType | None = UNSET


class UsageRow(Group, kw_only=True):
    """`None` is a total to which nothing known has been added."""

    requests: Count
    input_tokens: Count | None
    output_tokens: Count | None
    cached_tokens: Count | None
    gpu_seconds: Number | None
    energy_joules: Number | None
    uncounted_requests: Count | None = None
    cost: float | UnsetType | None = UNSET


class IdleRow(Group, kw_only=True):
    gpu_seconds: Number | None
    energy_joules: Number | None
    cost: float | UnsetType | None = UNSET


class Usage(Struct, omit_defaults=True, kw_only=True):
    """Of one run, or of several. Old totals that were merged have no node."""

    node: str | UnsetType | None = UNSET
    node_id: str | UnsetType | None = UNSET
    tenants: list[UsageRow]
    idle: list[IdleRow] = []

    @property
    def requests(self) -> int:
        return sum(row.requests for row in self.tenants)


class UsageByRun(Struct, omit_defaults=True):
    nodes: list[Usage]
    # An end of the range or of a day fell inside a total, which counts at its first request.
    rounded: bool = False
    problems: list[str] = []


class UsageBuilder:
    def __init__(self, by: Sequence[str]) -> None:
        self.by = by
        self.idle_by = [name for name in by if name in IDLE_DIMENSIONS]
        # The values of `AMOUNTS`, by the values of the dimensions.
        self._used: dict[tuple[Any, ...], Sequence[Any]] = {}
        self._idle: dict[tuple[Any, ...], Sequence[Any]] = {}

    def add_used(self, key: tuple[Any, ...], amounts: Sequence[Any]) -> None:
        before = self._used.get(key)
        self._used[key] = amounts if before is None else add_amounts(before, amounts)

    def add_idle(self, key: tuple[Any, ...], seconds: float | None, joules: float | None) -> None:
        self._idle[key] = add_amounts(self._idle.get(key, (None, None)), (seconds, joules))

    def add(self, part: Usage) -> Self:
        for row in part.tenants:
            key = tuple([getattr(row, name) for name in self.by])
            self.add_used(key, [getattr(row, name) for name in AMOUNTS])
        for idle in part.idle:
            key = tuple(getattr(idle, name) for name in self.idle_by)
            self.add_idle(key, idle.gpu_seconds, idle.energy_joules)
        return self

    def build(self, **run: str | None) -> Usage:
        """By tenant alone, the largest user comes first. Otherwise rows are in order."""
        used = [
            UsageRow(
                **dict(zip(self.by, key, strict=True)),
                requests=requests,
                input_tokens=inputs,
                output_tokens=outputs,
                cached_tokens=cached,
                gpu_seconds=_rounded(seconds),
                energy_joules=_rounded(joules),
                uncounted_requests=uncounted,
            )
            for key, (requests, inputs, outputs, cached, seconds, joules, uncounted) in _in_order(
                self._used
            )
        ]
        if list(self.by) == ["tenant"]:
            used.sort(key=lambda r: (-(r.gpu_seconds or 0), -(r.output_tokens or 0), -r.requests))
        idle = [
            IdleRow(
                **dict(zip(self.idle_by, key, strict=True)),
                # A step is taken from the idle time when it is reported, which may be a day later.
                gpu_seconds=_rounded(seconds and max(seconds, 0)),
                energy_joules=_rounded(joules),
            )
            for key, (seconds, joules) in _in_order(self._idle)
        ]
        return Usage(tenants=used, idle=idle, **run)


def parse_dimensions(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(text.lower().replace(",", " ").split()))
    if not names or not set(names) <= set(DIMENSIONS):
        raise ValueError(f"one or more of {', '.join(DIMENSIONS)}")
    return names


def merge_usage(parts: Sequence[Usage], by: Sequence[str]) -> Usage:
    builder = UsageBuilder(by)
    for part in parts:
        builder.add(part)
    return builder.build()


def add_amounts(first: Iterable[Any], second: Iterable[Any]) -> tuple[Any, ...]:
    """`None` stays only where neither is known."""
    return tuple([b if a is None else a + (b or 0) for a, b in zip(first, second, strict=True)])


class Calendar(NamedTuple):
    """Where days begin. It needs no database of zones, which a node may lack."""

    # The Unix time from which each offset from UTC holds, with that offset in seconds.
    offsets: tuple[tuple[int, int], ...] = ((0, 0),)

    @classmethod
    def parse(cls, text: str) -> Self:
        offsets = []
        for part in text.split(","):
            if (found := _OFFSET.fullmatch(part)) is None:
                raise ValueError("an offset such as +01:00, and any changes as ,UNIX_TIME=+02:00")
            seconds = int(found[3]) * 3600 + int(found[4]) * 60
            offsets.append((int(found[1] or 0), -seconds if found[2] == "-" else seconds))
        return cls(tuple(sorted(offsets)))

    def as_text(self) -> str:
        def one(at: int, seconds: int) -> str:
            hours, minutes = divmod(abs(seconds) // 60, 60)
            return f"{f'{at}=' if at else ''}{'-' if seconds < 0 else '+'}{hours:02}:{minutes:02}"

        return ",".join(one(*change) for change in self.offsets)

    def zone_at(self, at: float) -> timezone:
        return timezone(timedelta(seconds=self.offsets[self._place_of(at)][1]))

    def period_at(self, at: int, *, is_month: bool) -> tuple[str, int]:
        """The date at that Unix time, and when its day or month ends."""
        offset = self.offsets[place := self._place_of(at)][1]
        local = (_EPOCH + timedelta(seconds=at + offset)).replace(hour=0, minute=0, second=0)
        following = local + timedelta(1)
        if is_month:
            following = (local.replace(day=1) + timedelta(32)).replace(day=1)
        midnight = round(following.timestamp())
        for changed_at, changed_to in self.offsets[place + 1 :]:
            if changed_at > midnight - offset:
                break
            if changed_at + changed_to >= midnight:  # the clocks jumped over it
                return local.date().isoformat(), changed_at
            offset = changed_to
        return local.date().isoformat(), midnight - offset

    def _place_of(self, at: float) -> int:
        return max(bisect.bisect_right(self.offsets, at, key=lambda change: change[0]) - 1, 0)


def _in_order(rows: dict[tuple[Any, ...], Sequence[Any]]) -> list[tuple[tuple[Any, ...], Any]]:
    return sorted(rows.items(), key=lambda item: [name or "" for name in item[0]])


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 6)
