"""What the requests of a range of time add up to, for each run of each node."""

import sqlite3
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from inferpulse.companion.analysis.requests.search import Selection
from inferpulse.companion.store.history.database import Column, ints, select, strings, text_of
from inferpulse.companion.store.history.lookups import find_all
from inferpulse.companion.store.history.lost_time import DELAY_COLUMNS, MAX_LISTED, LostTime
from inferpulse.companion.store.history.node_events import decode_event, without_repeats
from inferpulse.companion.store.history.reader import Filter, Reader, Table, within
from inferpulse.companion.store.history.rows import NODE_COLUMNS
from inferpulse.companion.store.history.sampling import Sample
from inferpulse.companion.store.history.usage import NodeKey
from inferpulse.schema.event import Event

MAX_EVENTS = 100
MAX_TENANTS = 1000
# By name in the answer: the column, and how many of its units make one.
_MEASURES = {
    "duration_s": ("duration", 1e6),
    "ttft_s": ("ttft", 1e6),
    "time_per_output_token_s": ("token_time", 1e6),
    "input_tokens": ("input_tokens", 1),
    "output_tokens": ("output_tokens", 1),
}


@dataclass
class _Part:
    requests: int = 0
    duration: int = 0
    times: list[int] = field(default_factory=list)
    outcomes: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    counts: Counter[str] = field(default_factory=Counter)
    largest: dict[str, float] = field(default_factory=dict)
    samples: defaultdict[str, Counter[float]] = field(default_factory=lambda: defaultdict(Counter))
    lost: LostTime = field(default_factory=LostTime)
    # Those that cost others most by their own account, for when the delays are only sampled.
    worst: list[dict[str, Any]] = field(default_factory=list)
    # By tenant: those that met their targets under `None`, and the others by cause.
    targets: dict[str | None, Counter[str | None]] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)


def summarize(reader: Reader, selection: Selection) -> dict[str, Any]:
    """What `/pulse/summary` serves."""
    builder = _Builder(reader)
    tables = [(t, reader.rows(selection, t)) for t in reader.tables(selection.microseconds)]
    for table, rows in tables:
        for add in (builder.add_outcomes, builder.add_targets):
            reader.read(table.path, add, table, rows)
    sample = Sample(sum(part.counts["duration_s"] for part in builder.parts.values()))
    columns = [*NODE_COLUMNS, *ints(*(name for name, _ in _MEASURES.values()), optional=True)]
    completed = [(table, rows.with_text("outcome", "completed")) for table, rows in tables]
    sample.read(reader, completed, columns, builder.add_sampled)
    delays = Sample(sum(part.lost.delayed for part in builder.parts.values()))
    delayed = [(table, rows.also("delays NOT NULL")) for table, rows in tables]
    delays.read(reader, delayed, [*NODE_COLUMNS, *DELAY_COLUMNS], builder.add_delays)
    # A request's own account does not say whose requests it delayed.
    for table, rows in tables if delays.is_partial and selection.tenant is None else ():
        reader.read(table.path, builder.add_worst, table, rows)
    events = within(reader.of_nodes(selection.node), selection.microseconds, "time")
    for path in reader.segments:
        reader.read(path, builder.add_events, events)
    nodes = [builder.describe(key, part, sample, delays) for key, part in builder.parts.items()]
    problems = {"problems": reader.problems} if reader.problems else {}
    return {"nodes": nodes, "oldest_at": reader.oldest_at(), **problems}


class _Builder:
    def __init__(self, reader: Reader) -> None:
        self.parts: defaultdict[NodeKey, _Part] = defaultdict(_Part)
        self._reader = reader

    def add_outcomes(self, db: sqlite3.Connection, table: Table, rows: Filter) -> None:
        figures = (f"{how}({name})" for name, _ in _MEASURES.values() for how in ("count", "max"))
        columns = [
            *strings(text_of("outcome"), f"ifnull({text_of('reason')}, 'unknown')"),
            *ints("count(*)", "count(delays)", "sum(duration)"),
            *ints("min(received_at)", "max(received_at + duration)"),
            *ints(*figures, optional=True),
        ]
        rest = f"FROM {table.name} WHERE {rows.sql} GROUP BY node, outcome, reason"
        for part, values in self._select(db, columns, rest, rows):
            outcome, reason, count, delayed, duration, first_at, last_at, *counts = values
            part.outcomes[outcome][reason] += count
            part.requests += count
            part.lost.delayed += delayed
            part.duration += duration
            part.times += first_at, last_at
            for name, known, largest in zip(_MEASURES, counts[::2], counts[1::2], strict=True):
                if outcome == "completed" and known:
                    part.counts[name] += known
                    part.largest[name] = max(part.largest.get(name, 0), largest)

    def add_targets(self, db: sqlite3.Connection, table: Table, rows: Filter) -> None:
        columns = strings(text_of("tenant"), text_of("miss_cause"), optional=True)
        columns += ints("met_targets", "count(*)")
        rest = f"""FROM {table.name} WHERE {rows.sql} AND met_targets NOT NULL
            GROUP BY node, tenant, met_targets, miss_cause ORDER BY count(*) DESC"""
        for part, (tenant, cause, met, count) in self._select(db, columns, rest, rows):
            has_room = tenant in part.targets or len(part.targets) < MAX_TENANTS
            counts = part.targets.setdefault(tenant if has_room else "other", Counter())
            counts[None if met else cause or "unknown"] += count

    def add_worst(self, db: sqlite3.Connection, table: Table, rows: Filter) -> None:
        columns = [
            *ints("delayed_others"),
            *strings("id"),
            *strings(text_of("tenant"), optional=True),
        ]
        rest = f"""FROM {table.name} WHERE {rows.sql} AND delayed_others > 0
            ORDER BY delayed_others DESC LIMIT {MAX_LISTED}"""
        for part, (lost, one, tenant) in self._select(db, columns, rest, rows):
            culprit = {"request_id": one, "tenant": tenant, "seconds": lost / 1e6, "requests": None}
            part.worst.append(culprit)

    def add_delays(self, name: str, node_id: str, *values: Any) -> None:
        self.parts[name, node_id].lost.add(*values)

    def add_sampled(self, node: str, node_id: str, *values: int | None) -> None:
        part = self.parts[node, node_id]
        for (name, (_, units)), value in zip(_MEASURES.items(), values, strict=True):
            if value is not None:
                part.samples[name][float(f"{value / units:.3g}")] += 1

    def add_events(self, db: sqlite3.Connection, rows: Filter) -> None:
        rest = f"FROM events WHERE {rows.sql} ORDER BY time DESC LIMIT {10 * MAX_EVENTS}"
        for part, (event,) in self._select(db, strings("event"), rest, rows):
            part.events.append(decode_event(event))

    def describe(self, key: NodeKey, part: _Part, sample: Sample, delays: Sample) -> dict[str, Any]:
        worst = sorted(part.worst, key=lambda one: -one["seconds"])[:MAX_LISTED]
        culprits = worst if delays.is_partial else part.lost.culprits()
        found = find_all(self._reader, [one["request_id"] for one in culprits])
        prompts = {timeline["id"]: timeline["input_tokens"] for timeline in found}
        return {
            "node": key[0],
            "node_id": key[1],
            "requests": part.requests,
            "first_at": min(part.times) / 1e6 if part.times else None,
            "last_at": max(part.times) / 1e6 if part.times else None,
            "duration_s": part.duration / 1e6,
            "outcomes": {outcome: dict(reasons) for outcome, reasons in part.outcomes.items()},
            "distributions": {name: _distribution(part, name) for name in _MEASURES},
            "sampled": sample.is_partial or delays.is_partial,
            **part.lost.by_cause_and_tenant(),
            "culprits": [
                one | {"input_tokens": prompts.get(one["request_id"])} for one in culprits
            ],
            "targets": [_attainment(tenant, counts) for tenant, counts in part.targets.items()],
            "events": without_repeats(part.events)[-MAX_EVENTS:],
        }

    def _select(
        self, db: sqlite3.Connection, columns: list[Column], rest: str, rows: Filter
    ) -> list[tuple[_Part, tuple[Any, ...]]]:
        found = select(db, [*NODE_COLUMNS, *columns], rest, rows.parameters)
        return [(self.parts[row[0], row[1]], row[2:]) for row in found]


def _distribution(part: _Part, name: str) -> dict[str, Any]:
    count, sample, units = part.counts[name], part.samples[name], _MEASURES[name][1]
    weight = 1 if count == sample.total() else count / max(sample.total(), 1)
    return {
        "count": count,
        "max": part.largest[name] / units if count else None,
        "values": [[value, times * weight] for value, times in sorted(sample.items())],
    }


def _attainment(tenant: str | None, counts: Counter[str | None]) -> dict[str, Any]:
    misses = {cause: count for cause, count in counts.most_common() if cause}
    return {"tenant": tenant, "met": counts[None], "missed": sum(misses.values()), "misses": misses}
