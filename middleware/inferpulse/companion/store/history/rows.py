"""A timeline as a compact row, and back. Its events are left out."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, get_type_hints

import msgspec

from inferpulse.companion.analysis.requests.explanation import opening
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.store.history.database import Column, as_json, strings, text_of
from inferpulse.companion.store.history.delays import pack_delays, unpack_delays

Timeline = dict[str, Any]

# The outcome column of a request that was in flight when its process ended.
UNFINISHED = "unfinished"
_UNFINISHED_TEXT = "Its process ended with no record of its outcome. Last seen: "
# Explanations differ mostly in these, so the words between them are stored once.
_NUMBER_OR_ID = re.compile(r"([0-9a-f]{20}|[0-9][0-9.,]*)")
_IN_LAYOUT = ("path", "operation", "stream", "status_code", "priority", "unparsed")
_COUNTS = ("chunks", "preemptions")
_TIMES = ("predicted_ttft_s", "longest_gap_s")
_NOT_KNOWN = (None, None)


class Row(msgspec.Struct, gc=False):
    """In the order of the table's columns. It is hidden from the garbage collector, which each
    write's rows would otherwise set off."""

    received_at: int
    duration: int
    ttft: int | None
    token_time: int | None
    met_targets: int | None
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    gpu_time: int | None
    energy: int | None
    delayed_others: int | None
    node: str
    outcome: str
    reason: str | None
    tenant: str | None
    # Whose usage it adds to: empty for no tenant, and `None` for a request that adds to nobody's.
    usage_tenant: str | None
    model: str | None
    miss_cause: str | None
    advice: str | None
    # What many requests have in common, and the numbers that fill it in.
    layout: str
    id: str
    client_id: str | None
    response_id: str | None
    # MessagePack: bytes on the way in, and hex on the way out.
    delays: Any
    numbers: Any


_FIELDS = Row.__struct_fields__
_EMPTY = Row(*list[Any]([None] * len(_FIELDS)))
NODE_COLUMN = _FIELDS.index("node")
TEXT_COLUMNS = slice(NODE_COLUMN + 1, _FIELDS.index("id"))
NODE_COLUMNS = strings(*(f"(SELECT {n} FROM nodes WHERE number = node)" for n in ("name", "id")))
_EXPRESSIONS = [
    *_FIELDS[:NODE_COLUMN],
    NODE_COLUMNS[0].sql,
    *map(text_of, _FIELDS[TEXT_COLUMNS]),
    *("id", "client_id", "response_id", "hex(delays)", "hex(numbers)"),
]
# What to select for `timeline_from`.
COLUMNS = [*map(Column, _EXPRESSIONS, get_type_hints(Row).values()), NODE_COLUMNS[1]]


def to_micro(value: float | None) -> int | None:
    return None if value is None else round(value * 1e6)


def from_micro(value: int | None) -> float | None:
    return None if value is None else value / 1e6


def row_from(timeline: Mapping[str, Any], usage_tenant: str | None, events: int) -> Row:
    """One with no outcome is stored as it should be read if its process ends now."""
    parts, phases = _NUMBER_OR_ID.split(timeline["explanation"]), timeline["phases"]
    layout = (
        [timeline[name] for name in _IN_LAYOUT],
        [(phase["name"], phase["index"], phase["open"]) for phase in phases],
        parts[::2],
    )
    numbers = (
        events,
        [timeline[name] for name in _COUNTS],
        [to_micro(timeline[name]) for name in _TIMES],
        _phase_times(phases),
        " ".join(parts[1::2]),
    )
    return Row(
        round(timeline["received_at"] * 1e6),
        round(timeline["duration_s"] * 1e6),
        to_micro(timeline["ttft_s"]),
        to_micro(timeline["time_per_output_token_s"]),
        timeline["met_targets"],
        timeline["input_tokens"],
        timeline["output_tokens"],
        timeline["cached_tokens"],
        to_micro(timeline["gpu_seconds"]),
        to_micro(timeline["energy_joules"]),
        to_micro(timeline["delayed_others_s"]),
        timeline["node"],
        timeline["outcome"] or UNFINISHED,
        timeline["reason"],
        timeline["tenant"],
        usage_tenant,
        timeline["model"],
        timeline["miss_cause"],
        timeline["advice"],
        as_json(layout),
        timeline["id"],
        timeline["client_id"],
        timeline["response_id"],
        pack_delays(timeline["delays"], timeline["id"], timeline["tenant"]),
        msgspec.msgpack.encode(numbers),
    )


def brief_row(record: Record, now: float, usage_tenant: str | None) -> Row:
    """A cheap row for a request in flight: it has no phases, delays or costs."""
    http, duration, counts = record.http, record.duration(now), record.counts
    parts = _NUMBER_OR_ID.split(f"{opening(record, duration)}.")
    fields = record.path, record.operation, http.stream, http.status_code, record.priority, None
    events = len(record.events.kept) + record.events.omitted
    numbers = events, _NOT_KNOWN, _NOT_KNOWN, (), " ".join(parts[1::2])
    return msgspec.structs.replace(
        _EMPTY,
        received_at=round((record.unix_offset + record.received_at) * 1e6),
        duration=round(duration * 1e6),
        ttft=to_micro(record.ttft_s),
        input_tokens=counts.input,
        output_tokens=counts.output,
        cached_tokens=counts.cached,
        node=record.context.node.name,
        outcome=UNFINISHED,
        tenant=record.tenant,
        usage_tenant=usage_tenant,
        model=record.model,
        layout=as_json((fields, (), parts[::2])),
        id=record.id,
        client_id=record.client_id,
        response_id=record.response.response_id,
        numbers=msgspec.msgpack.encode(numbers),
    )


def timeline_from(values: Sequence[Any]) -> Timeline:
    """From the values of `COLUMNS`. Raises `msgspec.DecodeError` for a damaged row."""
    try:
        return _timeline(Row(*values[:-1]), values[-1])
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise msgspec.DecodeError(f"a row cannot be read ({error})") from None


def operation_of(row: Row) -> str:
    return str(msgspec.json.decode(row.layout)[0][_IN_LAYOUT.index("operation")])


def mark_unfinished(timeline: Timeline) -> Timeline:
    """For the last record of a request whose process has ended."""
    explanation = _UNFINISHED_TEXT + (timeline.get("explanation") or "")
    return {**timeline, "outcome": None, "explanation": explanation, UNFINISHED: True}


def _timeline(row: Row, node_id: str) -> Timeline:
    fields, phases, words = msgspec.json.decode(row.layout)
    events, counts, times, phase_times, figures = msgspec.msgpack.decode(bytes.fromhex(row.numbers))
    moments = list(itertools.accumulate(phase_times))
    sentence = zip(words, [*figures.split(), ""], strict=True)
    timeline = {
        "id": row.id,
        "client_id": row.client_id,
        "response_id": row.response_id,
        "node": row.node,
        "node_id": node_id,
        "tenant": row.tenant,
        "received_at": row.received_at / 1e6,
        **dict(zip(_IN_LAYOUT, fields, strict=True)),
        "model": row.model,
        "outcome": row.outcome,
        "reason": row.reason,
        "ttft_s": from_micro(row.ttft),
        "time_per_output_token_s": from_micro(row.token_time),
        "met_targets": None if row.met_targets is None else bool(row.met_targets),
        "miss_cause": row.miss_cause,
        "duration_s": row.duration / 1e6,
        "input_tokens": row.input_tokens,
        "output_tokens": row.output_tokens,
        "cached_tokens": row.cached_tokens,
        **dict(zip(_COUNTS, counts, strict=True)),
        **dict(zip(_TIMES, map(from_micro, times), strict=True)),
        "phases": [
            {"name": name, "index": index, "start_s": at / 1e6, "duration_s": took / 1e6, "open": o}
            for (name, index, o), at, took in zip(
                phases, moments[::2], phase_times[1::2], strict=True
            )
        ],
        "delays": [_delay(*delay) for delay in unpack_delays(row.delays, row.id, row.tenant)],
        "delayed_others_s": from_micro(row.delayed_others),
        "gpu_seconds": from_micro(row.gpu_time),
        "energy_joules": from_micro(row.energy),
        "explanation": "".join(text + figure for text, figure in sentence),
        "advice": row.advice,
        "events": [],
        "omitted_events": events,
    }
    return mark_unfinished(timeline) if row.outcome == UNFINISHED else timeline


def _phase_times(phases: Sequence[Mapping[str, Any]]) -> list[int]:
    """Each one's start after the end of the one before, which is mostly 0, and its length."""
    times, end = list[int](), 0
    for phase in phases:
        start, length = round(phase["start_s"] * 1e6), round(phase["duration_s"] * 1e6)
        times += start - end, length
        end = start + length
    return times


def _delay(cause: str, lost: int, start: int, culprit: str | None, tenant: str | None) -> Timeline:
    times = {"seconds": lost / 1e6, "start_s": start / 1e6}
    return {"cause": cause, **times, "request_id": culprit, "tenant": tenant}
