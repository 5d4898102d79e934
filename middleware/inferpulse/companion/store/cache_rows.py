"""A timeline's `cache` as a row of that table, and back, and what such rows add up to."""

import sqlite3
from collections import defaultdict
from itertools import accumulate, pairwise
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from inferpulse.companion.store.database import as_json, from_micro, select, to_micro
from inferpulse.schema.cache import SIZES
from inferpulse.schema.cache_summary import CacheSummary, MissRow, SizeRow, TenantRow
from inferpulse.schema.timeline import CACHE_COUNTS, Cache, MissedSeconds

_MISSES = CACHE_COUNTS[1:]
_DETAILS = {"evicted": "evicted_by", "changed": "changed_at", "other": "other_reason"}
_decode_gains = msgspec.json.Decoder(list[int | None]).decode


class CacheRow(Struct, array_like=True, gc=False):
    reused: int
    new: int
    evicted: int
    changed: int
    other: int
    new_time: int | None
    evicted_time: int | None
    changed_time: int | None
    other_time: int | None
    changed_at: str | None
    other_reason: str | None
    evicted_by: str | None
    evicted_ago: int | None
    capacity: int | None
    gains: str | None


CACHE_COLUMNS = ", ".join(CacheRow.__struct_fields__)


def cache_row_from(cache: Cache) -> CacheRow:
    gains: list[int | None] | None = None
    if (hits := cache.reused_by_size) is not None:
        gains = [more - before for before, more in pairwise([0, *hits])]
        gains += [None] * (len(hits) < len(SIZES))
        while gains and gains[-1] == 0:
            gains.pop()
    values: list[Any] = [getattr(cache, name) for name in CACHE_COUNTS]
    values += map(to_micro, astuple(cache.seconds) if cache.seconds else [None] * len(_MISSES))
    values += cache.changed_at, cache.other_reason, cache.evicted_by, to_micro(cache.evicted_ago_s)
    values += cache.capacity_tokens, None if gains is None else as_json(gains)
    return CacheRow(*values)


def cache_from(row: CacheRow) -> Cache:
    hits = None
    if row.gains is not None:
        gains = _decode_gains(row.gains)
        known = [gain for gain in gains if gain is not None]
        hits = list(accumulate(known if None in gains else known + [0] * (len(SIZES) - len(known))))
    times = row.new_time, row.evicted_time, row.changed_time, row.other_time
    return Cache(
        *(row.reused, row.new, row.evicted, row.changed, row.other),
        *(row.changed_at, row.other_reason, row.evicted_by, from_micro(row.evicted_ago)),
        None if row.new_time is None else MissedSeconds(*((time or 0) / 1e6 for time in times)),
        *(row.capacity, hits),
    )


def add_up_cache(
    db: sqlite3.Connection, *, with_misses: bool
) -> dict[tuple[int, int], CacheSummary]:
    """Of the rows in the temporary table `chosen`, by run and period. It blocks."""
    found: defaultdict[tuple[int, int], CacheSummary] = defaultdict(CacheSummary)
    rows, tokens = "chosen CROSS JOIN cache USING (number)", " + ".join(CACHE_COUNTS)
    sums = [f"sum({name})" for name in CACHE_COUNTS]
    sums += "count(new_time)", *(f"total({name}_time) / 1e6" for name in _MISSES)
    # SQLite takes `capacity` from the row with the latest time.
    sql = f"""SELECT run, period, json_array(tenant, count(*), {", ".join(sums)}),
        max(received_at), ifnull(capacity, 0) FROM {rows} GROUP BY run, period, tenant"""
    for run, period, row, at, capacity in select(db, tuple[int, int, TenantRow, int, int], sql):
        summary = found[run, period]
        summary.tenants.append(row)
        summary.latest = max(summary.latest, (at / 1e6, capacity))
    if not (found and with_misses):
        return found
    kinds = [
        f"""SELECT run, period, json_array('{kind}', tenant, {detail}, count(*), sum({kind}),
        total({kind}_time) / 1e6) FROM {rows} WHERE {kind} > 0 GROUP BY 1, 2, tenant, {detail}"""
        for kind, detail in _DETAILS.items()
    ]
    kinds.append(
        """SELECT run, period, json_array('lost', tenant, culprit_tenant, count(DISTINCT number), 0,
        total(lost) / 1e6) FROM chosen CROSS JOIN delays USING (number)
        WHERE delay_count > 0 AND cause = 'cache_evicted' GROUP BY 1, 2, tenant, culprit_tenant"""
    )
    for run, period, miss in select(db, tuple[int, int, MissRow], " UNION ALL ".join(kinds)):
        found[run, period].misses.append(miss)
    sql = f"""SELECT run, period, json_array(capacity, -1, sum({tokens}), 0) FROM {rows}
        WHERE gains NOT NULL AND capacity NOT NULL GROUP BY 1, 2, capacity
        UNION ALL SELECT run, period,
        json_array(capacity, key, ifnull(sum(value), 0), sum(iif(value IS NULL, other, 0)))
        FROM {rows}, json_each(gains) WHERE gains != '[]' AND capacity NOT NULL AND value IS NOT 0
        GROUP BY 1, 2, capacity, key"""
    for run, period, size in select(db, tuple[int, int, SizeRow], sql):
        found[run, period].sizes.append(size)
    return found
