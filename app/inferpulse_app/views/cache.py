"""Why prompts missed the prefix cache: for a node, and for one request."""

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from inferpulse.schema.timeline import CACHE_COUNTS, Cache, Timeline
from inferpulse_app.views import values
from inferpulse_app.views.lines import Part, heading, labelled, line, table

_BAR_CELLS = 40
# A size is enough if it hits no more than this below the largest.
_NEARLY_ALL = 0.01
# By list: its title, its key for the detail, and that column's name.
_LISTS = {
    "evictions": ("Who evicted whom", "evicted_by", "EVICTED BY"),
    "changed_at": ("What changed", "changed_at", "PART"),
    "other_reasons": ("Other misses", "other_reason", "REASON"),
}


def why_empty(found: dict[str, Any]) -> str:
    if not (requests := found["unexplained_requests"]):
        return "There are no requests to show."
    return (
        f"The cache's part in {values.pluralize(requests, 'request')} is not known. That needs "
        "an engine with prefix caching on, and its scheduler hooks: see `inferpulse doctor`."
    )


def cache_lines(found: dict[str, Any], limit: int) -> Iterator[Text]:
    """`found` is as `/pulse/cache` serves it."""
    if not found["requests"]:
        return
    tokens = values.count(sum(found[name] for name in CACHE_COUNTS))
    requests = values.pluralize(found["requests"], "request")
    yield line(
        (f"{values.percent(found['hit_ratio'])} of {tokens} prompt tokens were reused", "bold"),
        f", in {requests}.",
    )
    if unknown := found["unexplained_requests"]:
        yield line((f"That leaves out {unknown:,} whose use of the cache is not known.", "yellow"))
    yield from _tenants(found["tenants"], limit)
    for name, (title, key, column) in _LISTS.items():
        rows = [
            [
                *(values.count(one["tokens"]), values.seconds(one["seconds"])),
                *(values.count(one["requests"]), one["tenant"] or "", one[key] or ""),
            ]
            for one in found[name][:limit]
        ]
        if rows:
            yield from heading(title, _more(found[name], limit))
            yield from table(("TOKENS", "TOOK", "REQUESTS", "TENANT", column), rows, ">>><<")
        if name == "evictions" and (delays := found["eviction_delays"]):
            lost = values.seconds(sum(one["seconds"] or 0 for one in delays))
            yield line((f"With the requests that waited for that work, it cost {lost}.", "dim"))
    yield from _curve(found)


def request_line(cache: Cache) -> Text:
    details = {
        "evicted": cache.evicted_by and f" by {cache.evicted_by}",
        "changed": cache.changed_at and f" at {cache.changed_at}",
        "other": cache.other_reason and f" ({cache.other_reason})",
    }
    parts = (
        f"{tokens:,} {name}{details.get(name) or ''}"
        for name in CACHE_COUNTS
        if (tokens := getattr(cache, name)) or name == "reused"
    )
    return labelled("Cache", ", ".join(parts))


def session_lines(turns: list[Timeline], *, has_more: bool) -> Iterator[Text]:
    """`turns` are oldest first."""
    rows: list[list[Part]] = []
    for turn in turns:
        cache = turn.cache
        why = cache and (cache.changed_at or (cache.evicted_by and f"by {cache.evicted_by}"))
        counts = (values.count(getattr(cache, name, None)) for name in CACHE_COUNTS[:4])
        when = values.time_of_day(turn.received_at), values.seconds(turn.ttft_s)
        rows.append([(turn.id[:40], "cyan"), *when, *counts, why or ""])
    if rows:
        header = "ID", "RECEIVED", "TTFT", *map(str.upper, CACHE_COUNTS[:4]), ""
        yield from table(header, rows, "<<>>>>><")
    if has_more:
        yield line(("There are earlier turns; --limit shows them.", "dim"))


def _tenants(tenants: list[dict[str, Any]], limit: int) -> Iterator[Text]:
    shown, misses = tenants[:limit], CACHE_COUNTS[1:]
    tokens = [
        [
            values.percent(one["hit_ratio"]),
            *(values.count(one[n]) for n in CACHE_COUNTS),
            one["tenant"] or "",
        ]
        for one in shown
    ]
    yield from heading("Prompt tokens", _more(tenants, limit))
    yield from table(("HIT", *map(str.upper, CACHE_COUNTS), "TENANT"), tokens, ">>>>>><")
    times = [
        [*(values.seconds(one["seconds"][name]) for name in misses), one["tenant"] or ""]
        for one in shown
        if one["seconds"]
    ]
    if times:
        yield from heading("Time to compute them")
        yield from table((*map(str.upper, misses), "TENANT"), times, ">>>><")


def _curve(found: dict[str, Any]) -> Iterator[Text]:
    if (curve := found["curve"]) is None:
        yield from heading("With another size", "not known for this cache")
        return
    now, rows = found["capacity_tokens"], list[list[Part]]()
    for point in curve:
        ratio, size = point["hit_ratio"], point["tokens"] / now
        bar = "#" * round((ratio or 0) * _BAR_CELLS)
        cells = values.count(point["tokens"]), "now" if size == 1 else f"{size:.3g}x"
        percent = values.UNKNOWN if ratio is None else f"{ratio:.1%}"
        rows.append([*cells, percent, (bar, "green" if size == 1 else "dim")])
    yield from heading("With another size", "an estimate, for the same requests")
    yield from table(("TOKENS", "SIZE", "HIT", ""), rows, ">>><")
    if (best := curve[-1]["hit_ratio"]) is not None:
        enough = next(one for one in curve if one["hit_ratio"] >= best - _NEARLY_ALL)["tokens"]
        if enough <= now:
            yield line("A larger cache would not have helped.")
        elif enough < curve[-1]["tokens"]:
            yield line(f"{enough:,} tokens, {enough / now:.3g} times the cache, would be enough.")
        else:
            yield line("Hits were still rising at 16 times the cache.")


def _more(rows: list[Any], limit: int) -> str:
    return f"{limit} of {len(rows):,}; --limit shows more" if len(rows) > limit else ""
