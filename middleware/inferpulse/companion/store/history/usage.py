"""Each tenant's usage in a range of time: from rows while they are kept, and then from totals."""

import sqlite3
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from inferpulse.companion.analysis.requests.search import Selection
from inferpulse.companion.analysis.steps.usage import UsageCounts, usage_json
from inferpulse.companion.store.history.database import (
    LACKS_A_COUNT,
    ints,
    select,
    strings,
    text_of,
)
from inferpulse.companion.store.history.indexing import (
    IS_UNCOUNTED,
    LAST_INDEXED,
    MINUTE,
    USAGE_COLUMNS,
)
from inferpulse.companion.store.history.reader import Filter, Reader, within
from inferpulse.companion.store.history.rows import NODE_COLUMNS

# A node's name and id. Both are `None` for old totals that have been merged.
NodeKey = tuple[str | None, str | None]

Rows = list[tuple[Any, ...]]

_OF_ROWS = [*NODE_COLUMNS, *strings(text_of("usage_tenant"))]
_OF_TOTALS = [*strings("node", "node_id", optional=True), *strings("tenant")]
_SUMS = ints(*(f"sum({name})" for name in ("requests", *USAGE_COLUMNS)), optional=True)
_AMOUNTS = ", ".join(USAGE_COLUMNS)
_AS_USAGE = f"node, usage_tenant, received_at, received_at, 1, {_AMOUNTS}"
# Totals are kept apart by which counts are known, so that each knows its uncounted requests.
BY_KNOWN_COUNTS = "input_tokens IS NULL, output_tokens IS NULL"
_AMOUNTS_IN_TOTALS = _AMOUNTS.replace(
    "output_tokens", f"ifnull(output_tokens, iif({IS_UNCOUNTED}, NULL, 0)) AS output_tokens"
)


class Usage(msgspec.Struct):
    by_node: dict[NodeKey, UsageCounts] = {}
    # An end of the range fell inside a total, which was counted by the time of its first request.
    rounded: bool = False
    problems: list[str] = []

    def add(self, node: NodeKey, tenant: str, amounts: Sequence[Any]) -> None:
        _add(self.by_node.setdefault(node, {}), tenant, amounts)

    def as_json(self, tenant: str | None, *, by_node: bool) -> dict[str, Any]:
        notes = {"rounded": self.rounded, "problems": self.problems}
        notes = {name: value for name, value in notes.items() if value}
        if by_node:
            parts = ((key, usage_json(counts, tenant)) for key, counts in self.by_node.items())
            nodes = [{"node": k[0], "node_id": k[1], "tenants": rows} for k, rows in parts if rows]
            return {"nodes": nodes, **notes}
        total: UsageCounts = {}
        for counts in self.by_node.values():
            for name, amounts in counts.items():
                _add(total, name, amounts)
        return {"tenants": usage_json(total, tenant), **notes}


def read_usage(reader: Reader, selection: Selection) -> Usage:
    """The totals are read last: by then they hold any segment that went before we reached it."""
    nodes, times = reader.nodes(selection.node, "node", "node_id"), selection.microseconds
    of_nodes, by_file = reader.of_nodes(selection.node), {}
    for path in reader.segments:
        tables = reader.table_names(path)
        by_file[path.name] = reader.read(path, _of_segment, tables, of_nodes, nodes, times) or []
    if reader.totals is not None:
        added, totals = reader.read(reader.totals, _of_totals_file, nodes, times) or ([], [])
        by_file = {name: rows for name, rows in by_file.items() if (name,) not in added}
        by_file[reader.totals.name] = totals
    usage = Usage(problems=reader.problems)
    for rows in by_file.values():
        for name, node_id, tenant, is_cut, *amounts in rows:
            usage.rounded |= bool(is_cut)
            if amounts[0] or amounts[-1]:
                usage.add((name, node_id), tenant, in_plain_units(amounts))
    return usage


def usage_by_minute(db: sqlite3.Connection) -> Rows:
    """All of a segment's, as rows for the table of totals."""
    rest = f"""FROM (SELECT node, usage_tenant, received_at, 1 AS requests, {_AMOUNTS_IN_TOTALS}
        FROM requests WHERE usage_tenant NOT NULL)
        GROUP BY node, usage_tenant, received_at / {MINUTE}, {BY_KNOWN_COUNTS}"""
    times = ints("min(received_at)", "max(received_at)")
    own = select(db, [*_OF_ROWS, *times, *_SUMS], rest, {})
    amounts = [*ints("first_at", "last_at", "requests"), *ints(*USAGE_COLUMNS, optional=True)]
    return own + select(db, [*_OF_TOTALS, *amounts], "FROM totals", {})


def in_plain_units(amounts: Sequence[Any]) -> list[Any]:
    *counts, gpu_time, energy, uncounted = amounts
    plain = (None if micro is None else micro / 1e6 for micro in (gpu_time, energy))
    return [*counts, *plain, uncounted]


def add_amounts(first: Iterable[Any], second: Iterable[Any]) -> list[Any]:
    """`None` stays only where neither is known."""
    return [b if a is None else a + (b or 0) for a, b in zip(first, second, strict=True)]


def _add(counts: UsageCounts, tenant: str, amounts: Sequence[Any]) -> None:
    counts[tenant] = add_amounts(counts[tenant], amounts) if tenant in counts else list(amounts)


def _of_segment(
    db: sqlite3.Connection, tables: Sequence[str], of_nodes: Filter, nodes: Filter, times: range
) -> Rows:
    """Whole minutes come from their sums, and the rest from rows."""
    first_minute = min(-(-times.start // MINUTE) * MINUTE, times.stop)
    end_minute = max(times.stop // MINUTE * MINUTE, first_minute)
    in_range = "+received_at >= :since AND +received_at < :until"
    indexed = f"SELECT {_AS_USAGE} FROM requests WHERE +rowid <= {LAST_INDEXED}"
    sources = [
        "SELECT * FROM usage_by_minute WHERE first_at >= :first AND first_at < :end",
        f"{indexed} AND received_at >= :since AND received_at < :first",
        f"{indexed} AND received_at >= :end AND received_at < :until",
        f"SELECT {_AS_USAGE} FROM requests WHERE rowid > {LAST_INDEXED} AND {in_range}",
        *(f"SELECT {_AS_USAGE} FROM {name} WHERE {in_range}" for name in tables[1:]),
    ]
    rest = f"""FROM ({" UNION ALL ".join(sources)})
        WHERE usage_tenant NOT NULL AND {of_nodes.sql} GROUP BY node, usage_tenant"""
    limits = {"since": times.start, "until": times.stop, "first": first_minute, "end": end_minute}
    parameters = of_nodes.parameters | limits
    rows = select(db, [*_OF_ROWS, *ints("0"), *_SUMS, *ints("0")], rest, parameters)
    only_a_count = ints("0", "0", *["NULL"] * len(USAGE_COLUMNS), "count(*)", optional=True)
    for table in tables:
        rest = f"""FROM {table} WHERE received_at >= :since AND received_at < :until
            AND {IS_UNCOUNTED} AND usage_tenant NOT NULL AND {of_nodes.sql}
            GROUP BY node, usage_tenant"""
        rows += select(db, [*_OF_ROWS, *only_a_count], rest, parameters)
    return rows + _of_totals(db, nodes, times)


def _of_totals_file(db: sqlite3.Connection, nodes: Filter, times: range) -> tuple[Rows, Rows]:
    return select(db, strings("file"), "FROM totals_from", {}), _of_totals(db, nodes, times)


def _of_totals(db: sqlite3.Connection, nodes: Filter, times: range) -> Rows:
    counted = within(nodes, times, "first_at")
    is_cut = "max(first_at < :since OR last_at >= :until)"
    sums = [f"sum(CASE WHEN {counted.sql} THEN {n} END)" for n in ("requests", *USAGE_COLUMNS)]
    sums.append(f"sum(iif({counted.sql} AND {LACKS_A_COUNT}, requests, 0))")
    rest = f"""FROM totals WHERE {nodes.sql} AND last_at >= :since AND first_at < :until
        GROUP BY node, node_id, tenant"""
    return select(db, [*_OF_TOTALS, *ints(is_cut, *sums, optional=True)], rest, counted.parameters)
