"""What some requests' prompts add up to in the prefix cache. These merge, as summaries do."""

from collections.abc import Iterable
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import asdict, astuple

from inferpulse.schema.cache import SIZES
from inferpulse.schema.timeline import CACHE_COUNTS, Count, MissedSeconds, Number

# A point of the curve is not known if more than this share of the tokens might have hit there.
_MOST_UNSURE = 0.01
MAX_LISTED = 100


class TenantRow(Struct, array_like=True, gc=False):
    tenant: str | None
    requests: Count
    reused: Count
    new: Count
    evicted: Count
    changed: Count
    other: Count
    # Of `requests`, those whose times are known.
    timed: Count
    new_s: Number
    evicted_s: Number
    changed_s: Number
    other_s: Number


class MissRow(Struct, array_like=True, gc=False):
    """The misses of one kind that have a tenant and a detail in common."""

    # `evicted`, `changed` or `other`. With `lost`, the seconds are of `cache_evicted` delays.
    kind: str
    tenant: str | None
    # Who evicted them, the part that changed, or the reason.
    detail: str | None
    requests: Count
    tokens: Count
    seconds: Number


class SizeRow(Struct, array_like=True, gc=False):
    capacity_tokens: Count
    # A place in `SIZES`. Before the first is the row that counts all the tokens.
    place: int
    # The further tokens that a cache of that size would have hit, and those that it might have.
    gained: Count
    unsure: Count


class CacheSummary(Struct):
    tenants: list[TenantRow] = []
    misses: list[MissRow] = []
    sizes: list[SizeRow] = []
    # The time of the latest request, and the size of its cache.
    latest: tuple[Number, Count] = (0, 0)


Row = TypeVar("Row", TenantRow, MissRow, SizeRow)


def merge_caches(parts: list[CacheSummary]) -> CacheSummary | None:
    if len(parts) <= 1:
        return parts[0] if parts else None
    return CacheSummary(
        _added((row for part in parts for row in part.tenants), 1),
        _added((row for part in parts for row in part.misses), 3),
        _added((row for part in parts for row in part.sizes), 2),
        max(part.latest for part in parts),
    )


def describe_cache(summary: CacheSummary | None, requests: int) -> dict[str, Any]:
    """What `/pulse/cache` serves. `requests` is the number that reached the engine."""
    summary = summary or CacheSummary()
    tenants = sorted(summary.tenants, key=lambda row: (-_tokens(row), row.tenant or ""))
    whole = _added((TenantRow(None, *astuple(row)[1:]) for row in tenants), 1)
    total = _figures(whole[0] if whole else TenantRow(None, *[0] * 11))
    timed = {row.tenant for row in tenants if row.timed}

    def listed(kind: str, detail: str) -> list[dict[str, Any]]:
        rows = (row for row in summary.misses if row.kind == kind)
        return [
            {
                "tenant": row.tenant,
                detail: row.detail,
                "requests": row.requests,
                "tokens": row.tokens,
                "seconds": round(row.seconds, 6) if row.tenant in timed else None,
            }
            for row in sorted(rows, key=lambda row: (-row.tokens, -row.seconds, str(row)))
        ]

    return {
        **total,
        "unexplained_requests": max(requests - total["requests"], 0),
        "tenants": [{"tenant": row.tenant, **_figures(row)} for row in tenants],
        "evictions": listed("evicted", "evicted_by"),
        "eviction_delays": [_without_tokens(row) for row in listed("lost", "evicted_by")],
        "changed_at": listed("changed", "changed_at"),
        "other_reasons": listed("other", "other_reason"),
        "capacity_tokens": summary.latest[1] or None,
        **_curve(summary),
    }


def hit_ratios(summary: CacheSummary | None) -> list[dict[str, Any]]:
    """For a point of a trend: the tenants with the most prompt tokens."""
    rows = sorted(summary.tenants, key=_tokens, reverse=True)[:MAX_LISTED] if summary else []
    return [
        {"tenant": row.tenant, "tokens": tokens, "hit_ratio": row.reused / tokens}
        for row in rows
        if (tokens := _tokens(row))
    ]


def _added(rows: Iterable[Row], key_fields: int) -> list[Row]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(astuple(row)[:key_fields], []).append(row)
    added = []
    for key, alike in groups.items():
        columns = zip(*(astuple(row)[key_fields:] for row in alike), strict=True)
        added.append(type(alike[0])(*key, *map(sum, columns)))
    return added


def _tokens(row: TenantRow) -> int:
    return sum(getattr(row, name) for name in CACHE_COUNTS)


def _figures(row: TenantRow) -> dict[str, Any]:
    seconds = MissedSeconds(*(round(seconds, 6) for seconds in astuple(row)[-4:]))
    return {
        "requests": row.requests,
        **{name: getattr(row, name) if row.requests else None for name in CACHE_COUNTS},
        "hit_ratio": row.reused / tokens if (tokens := _tokens(row)) else None,
        "seconds": asdict(seconds) if row.timed else None,
    }


def _without_tokens(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name != "tokens"}


def _curve(summary: CacheSummary) -> dict[str, Any]:
    """Of the requests that met a cache of the latest size."""
    capacity = summary.latest[1]
    rows = {row.place: row for row in summary.sizes if row.capacity_tokens == capacity}
    if not (tokens := rows[-1].gained if -1 in rows else 0):
        return {"curve": None, "curve_tokens": None}
    points, hits, unsure = [], 0, 0
    for place, size in enumerate(SIZES):
        if (row := rows.get(place)) is not None:
            hits, unsure = hits + row.gained, unsure + row.unsure
        ratio = hits / tokens if unsure <= _MOST_UNSURE * tokens else None
        points.append({"tokens": int(size * capacity), "hit_ratio": ratio})
    return {"curve": points, "curve_tokens": tokens}
