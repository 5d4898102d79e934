"""A timeline as rows of the tables, and back. It blocks."""

import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from inferpulse.companion.store.cache_rows import (
    CACHE_COLUMNS,
    CacheRow,
    cache_from,
    cache_row_from,
)
from inferpulse.companion.store.database import (
    BadValue,
    as_json,
    each_of,
    from_micro,
    insert,
    number,
    select,
    to_micro,
)
from inferpulse.schema.admission import Refused
from inferpulse.schema.runs import Demand
from inferpulse.schema.timeline import UNFINISHED, Delay, Phase, Timeline, is_uncounted

# Every time zone's days begin at a multiple of this.
QUARTER_HOUR = 900_000_000
AMOUNTS = (
    *("requests", "input_tokens", "output_tokens", "cached_tokens"),
    *("gpu_time", "energy", "uncounted"),
)
# In a label's `outcome`, for totals that no request has: the time in which an engine had no work,
# its work for requests that nobody tracks, and the number of facts that were lost.
IDLE, UNTRACKED, LOST_FACTS = "idle", "untracked", "lost_facts"
USAGE_COLUMNS = f"label, period, first_at, last_at, {', '.join(AMOUNTS)}"
# To end an insert into `usage` or `totals`. A sum is null only while no part of it is known.
ADD_TO_PERIOD = f"""ON CONFLICT (label, period) DO UPDATE SET
    first_at = min(first_at, excluded.first_at), last_at = max(last_at, excluded.last_at),
    {", ".join(f"{n} = coalesce({n} + excluded.{n}, {n}, excluded.{n})" for n in AMOUNTS)}"""
# The amounts of a group of rows of `usage` or `totals`, and of `requests`.
SUMS_OF_USAGE = ", ".join(f"sum({name})" for name in AMOUNTS)
SUMS_OF_REQUESTS = ", ".join(["count(*)", *(f"sum({name})" for name in AMOUNTS[1:])])

# Part of the format: `detail` is compressed as if this came before it. The wording of
# explanations may change, and they then only take more room.
_DICTIONARY = (
    b'"Move blocking work off the event loop, or run more workers.""Give the engine a larger KV '
    b'cache, or run fewer requests at once.""Raise max_concurrent or this tenant\'s priority, or '
    b'add a replica.""Raise --max-num-seqs"Set --long-prefill-token-threshold (now off), for '
    b"example to 512, or lower --max-num-batched-tokens (now 8192), so that a long prompt takes "
    b"less of each step."
    b'"In flight for "Failed after  (the app answered with a server error)"Cancelled after  (the '
    b"client left)\"Rejected after under 1 ms (not authorized): the app's time is not broken down."
    b" for admission; preempted once at % KV use, which cost  for a reason that is not known to a "
    b"full batch, held most by tenant to a full KV cache; missed its first-token target, mostly by "
    b"other_prefill; its prompt delayed other requests by  s in all to other requests' prompts; "
    b"lost  s to the -token prompt of , tenant  ms for the first token; tokenized for  ms; waited "
    b' s behind  requests in the engine\'s queue["/v1/completions","text_completion",false,'
    b'"/v1/embeddings","embeddings",["admission",null,["wait",null,0,["preempted",0,"normal",'
    b'["/v1/chat/completions","chat",true,200,null,null,null,null,0,[["tokenize",null,'
    b',false],["queue",0,0,false],["prefill",0,0,false],["decode",0,0,false]],"Completed in  s: '
    b'prefilled  tokens (0 cached) in  ms; generated  tokens in  s.",null]'
)


class Label(NamedTuple):
    node: str | None
    node_id: str | None
    outcome: str | None
    tenant: str | None
    model: str | None
    usage_tenant: str | None
    usage_model: str | None


class Columns(Struct, array_like=True, gc=False):
    """Those of `requests`. The garbage collector would otherwise be set off by each write."""

    received_at: int
    # Orders the requests that were received in the same microsecond.
    seq: int
    duration: int
    ttft: int | None
    token_time: int | None
    reason: str | None
    met_targets: int | None
    miss_cause: str | None
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    gpu_time: int | None
    energy: int | None
    uncounted: int
    delay_count: int | None
    id: str
    client_id: str | None
    response_id: str | None
    session: str | None


# The cause, the time lost, its start, and the culprit with its tenant.
DelayRow = tuple[str, int, int, str | None, str | None]


class Row(Struct, array_like=True, gc=False):
    label: Label
    columns: Columns
    delays: list[DelayRow]
    # In history, a compressed `Detail`. In a temporary table, the whole timeline or nothing.
    detail: bytes
    cache: CacheRow | None = None


class Detail(Struct, array_like=True, omit_defaults=True, gc=False):
    """What no query chooses by or adds up. A release may add fields with defaults at the end."""

    path: str | None
    operation: str | None
    stream: bool | None
    status_code: int | None
    priority: str | None
    unparsed: str | None
    predicted_ttft: int | None
    delayed_others: int | None
    preemptions: int | None
    # Each one's name, index, start after the end of the one before, length, and whether it is open.
    phases: list[tuple[str, int | None, int, int, bool]]
    explanation: str | None
    advice: str | None
    events: int
    chunks: int | None
    longest_gap: int | None
    refusal: Refused | None = None
    demand: Demand | None = None

    def compressed(self) -> bytes:
        compressor = zlib.compressobj(wbits=-11, memLevel=4, zdict=_DICTIONARY)
        return b"z" + compressor.compress(msgspec.json.encode(self)) + compressor.flush()


class Total(NamedTuple):
    """Usage that has no rows."""

    label: Label
    first_at: int
    last_at: int
    amounts: tuple[int | None, ...]


# A label for its run, its time and its JSON.
EventRow = tuple[Label, int, str]

_COLUMNS = ", ".join(Columns.__struct_fields__)
LABEL_AND_COLUMNS = f"json_array({', '.join(Label._fields)}), json_array({_COLUMNS})"
_SAME_LABEL = " AND ".join(f"labels.{name} IS wanted.{name}" for name in Label._fields[2:])
_SAME_RUN = "runs.node IS wanted.node AND runs.node_id IS wanted.node_id"


def row_from(
    one: Timeline, outcome: str, usage_names: tuple[str | None, str | None], seq: int, detail: bytes
) -> Row:
    """`outcome` stands in for the timeline's, if it has none."""
    label = Label(
        one.node, one.node_id, one.outcome or outcome, one.tenant, one.model, *usage_names
    )
    delays = [
        (d.cause, round(d.seconds * 1e6), round(d.start_s * 1e6), d.request_id, d.tenant)
        for d in one.delays or ()
    ]
    columns = Columns(
        to_micro(one.received_at) or 0,
        seq,
        to_micro(one.duration_s) or 0,
        to_micro(one.ttft_s),
        to_micro(one.time_per_output_token_s),
        one.reason,
        None if one.met_targets is None else int(one.met_targets),
        one.miss_cause,
        one.input_tokens,
        one.output_tokens,
        one.cached_tokens,
        to_micro(one.gpu_seconds),
        to_micro(one.energy_joules),
        int(is_uncounted(one.operation, one.input_tokens, one.output_tokens)),
        None if one.delays is None else len(delays),
        one.id,
        one.client_id,
        one.response_id,
        one.session,
    )
    return Row(label, columns, delays, detail, cache_row_from(one.cache) if one.cache else None)


def total_of(row: Row) -> Total:
    """Its usage, for when it cannot be kept itself."""
    at, amounts = row.columns.received_at, (getattr(row.columns, name) for name in AMOUNTS[1:])
    return Total(row.label._replace(tenant=None, model=None), at, at, (1, *amounts))


def detail_of(one: Timeline, events: int, demand: Demand | None) -> Detail:
    phases, end = [], 0
    for phase in one.phases:
        start, length = round(phase.start_s * 1e6), round(phase.duration_s * 1e6)
        phases.append((phase.name, phase.index, start - end, length, phase.open))
        end = start + length
    return Detail(
        one.path,
        one.operation,
        one.stream,
        one.status_code,
        one.priority,
        one.unparsed,
        to_micro(one.predicted_ttft_s),
        to_micro(one.delayed_others_s),
        one.preemptions,
        phases,
        one.explanation,
        one.advice,
        events,
        one.chunks,
        to_micro(one.longest_gap_s),
        one.refusal,
        demand,
    )


def read_detail(compressed: bytes) -> Detail:
    try:
        content = zlib.decompressobj(-11, _DICTIONARY).decompress(compressed[1:])
    except zlib.error as error:
        raise BadValue(f"a row cannot be read ({error})") from None
    return msgspec.json.decode(content, type=Detail)


def timeline_from(row: Row) -> Timeline:
    """Raises `BadValue` or `msgspec.DecodeError` for a damaged row."""
    if row.detail.startswith(b"{"):
        return msgspec.json.decode(row.detail, type=Timeline)
    label, columns, detail = row.label, row.columns, read_detail(row.detail)
    phases, end = [], 0
    for name, index, gap, length, is_open in detail.phases:
        phases.append(Phase(name, index, (end + gap) / 1e6, length / 1e6, is_open))
        end += gap + length
    timeline = Timeline(
        id=columns.id,
        client_id=columns.client_id,
        response_id=columns.response_id,
        node=label.node,
        node_id=label.node_id,
        tenant=label.tenant,
        session=columns.session,
        priority=detail.priority,
        received_at=columns.received_at / 1e6,
        path=detail.path,
        operation=detail.operation,
        model=label.model,
        stream=detail.stream,
        status_code=detail.status_code,
        outcome=label.outcome,
        reason=columns.reason,
        ttft_s=from_micro(columns.ttft),
        time_per_output_token_s=from_micro(columns.token_time),
        predicted_ttft_s=from_micro(detail.predicted_ttft),
        refusal=detail.refusal,
        met_targets=None if columns.met_targets is None else bool(columns.met_targets),
        miss_cause=columns.miss_cause,
        duration_s=columns.duration / 1e6,
        input_tokens=columns.input_tokens,
        output_tokens=columns.output_tokens,
        cached_tokens=columns.cached_tokens,
        cache=cache_from(row.cache) if row.cache else None,
        chunks=detail.chunks,
        preemptions=detail.preemptions,
        unparsed=detail.unparsed,
        phases=phases,
        longest_gap_s=from_micro(detail.longest_gap),
        delays=[Delay(cause, lost / 1e6, at / 1e6, *who) for cause, lost, at, *who in row.delays],
        delayed_others_s=from_micro(detail.delayed_others),
        gpu_seconds=from_micro(columns.gpu_time),
        energy_joules=from_micro(columns.energy),
        explanation=detail.explanation,
        advice=detail.advice,
        events=[],
        omitted_events=detail.events,
    )
    if label.outcome == UNFINISHED:
        timeline.mark_unfinished()
    return timeline


def add_rows(db: sqlite3.Connection, rows: Sequence[Row], *, with_usage: bool = True) -> None:
    """With their usage, so that the two never disagree."""
    if not rows:
        return
    labels = _number_labels(db, {row.label for row in rows})
    numbered = list(enumerate(rows, (last := number(db, "SELECT max(number) FROM requests")) + 1))
    values = ((n, labels[row.label], *astuple(row.columns), row.detail) for n, row in numbered)
    insert(db, f"requests (number, label, {_COLUMNS}, detail)", values)
    delays = ((n, place, *one) for n, row in numbered for place, one in enumerate(row.delays))
    insert(db, "delays (number, place, cause, lost, start, culprit, culprit_tenant)", delays)
    caches = ((n, *astuple(row.cache)) for n, row in numbered if row.cache)
    insert(db, f"cache (number, {CACHE_COLUMNS})", caches)
    if with_usage:
        add_usage(db, last)


def add_usage(db: sqlite3.Connection, after_row: int) -> None:
    db.execute(f"INSERT INTO usage ({USAGE_COLUMNS}) {usage_by_period(after_row)} {ADD_TO_PERIOD}")


def usage_by_period(after_row: int) -> str:
    """SQL for the rows of `usage`."""
    return f"""SELECT label, received_at - received_at % {QUARTER_HOUR}, min(received_at),
        max(received_at), {SUMS_OF_REQUESTS} FROM requests
        WHERE number > {after_row} GROUP BY +label, 2"""


def add_totals(db: sqlite3.Connection, totals: Collection[Total]) -> None:
    if totals:
        labels = _number_labels(db, {total.label for total in totals})
        values = ((labels[label], at, at, last, *amounts) for label, at, last, amounts in totals)
        insert(db, f"totals ({USAGE_COLUMNS})", values, ADD_TO_PERIOD)


def add_events(db: sqlite3.Connection, events: Sequence[EventRow]) -> None:
    if events:
        runs = number_runs(db, {label for label, _, _ in events})
        values = ((runs[label], at, text) for label, at, text in events)
        insert(db, "events (run, time, event)", values)


def number_runs(db: sqlite3.Connection, labels: Collection[Label]) -> dict[Label, int]:
    """Each is a `run_label` with no outcome."""
    numbers = _number_labels(db, labels)
    runs = dict(select(db, tuple[int, int], "SELECT label, run FROM labels WHERE outcome IS NULL"))
    return {label: runs[numbers[label]] for label in labels}


def run_label(node: str | None, node_id: str | None, outcome: str | None = None) -> Label:
    return Label(node, node_id, outcome, None, None, None, None)


def read_rows(db: sqlite3.Connection, numbers: Iterable[int]) -> list[Row]:
    """In the order of their numbers."""
    chosen, given = f"number IN {each_of('numbers')}", {"numbers": as_json(list(numbers))}
    delays = defaultdict(list)
    sql = f"""SELECT number, json_array(cause, lost, start, culprit, culprit_tenant) FROM delays
        WHERE {chosen} ORDER BY number, place"""
    for of_row, delay in select(db, tuple[int, DelayRow], sql, given):
        delays[of_row].append(delay)
    sql = f"SELECT number, json_array({CACHE_COLUMNS}) FROM cache WHERE {chosen}"
    caches = dict(select(db, tuple[int, CacheRow], sql, given))
    sql = f"""SELECT number, {LABEL_AND_COLUMNS}, hex(detail)
        FROM requests CROSS JOIN labels USING (label) CROSS JOIN runs USING (run)
        WHERE {chosen} ORDER BY number"""
    found = select(db, tuple[int, Label, Columns, str], sql, given)
    return [
        Row(label, cells, delays[n], bytes.fromhex(rest), caches.get(n))
        for n, label, cells, rest in found
    ]


def read_totals(db: sqlite3.Connection, tables: Iterable[str] = ("usage", "totals")) -> list[Total]:
    """All of a file's usage, under the names that it goes by once the rows have gone."""
    label = "json_array(node, node_id, outcome, NULL, NULL, usage_tenant, usage_model)"
    both = " UNION ALL ".join(f"SELECT {USAGE_COLUMNS} FROM {table}" for table in tables)
    sql = f"""SELECT {label}, min(first_at), max(last_at), json_array({SUMS_OF_USAGE})
        FROM ({both}) JOIN labels USING (label) JOIN runs USING (run)
        GROUP BY run, outcome, usage_tenant, usage_model, first_at / {QUARTER_HOUR}"""
    return select(db, Total, sql)


def _number_labels(db: sqlite3.Connection, labels: Collection[Label]) -> dict[Label, int]:
    """Adds those that are new."""
    names = ", ".join(Label._fields[2:])
    db.execute(f"CREATE TEMP TABLE wanted ({', '.join(Label._fields)})")
    insert(db, "wanted", in_order := list(labels))
    db.execute(
        f"""INSERT INTO runs (node, node_id) SELECT DISTINCT node, node_id FROM wanted
        WHERE NOT EXISTS (SELECT 1 FROM runs WHERE {_SAME_RUN})"""
    )
    with_run = f"wanted CROSS JOIN runs ON {_SAME_RUN}"
    known = f"SELECT label FROM labels WHERE labels.run = runs.run AND {_SAME_LABEL}"
    db.execute(
        f"INSERT INTO labels (run, {names}) SELECT run, {names} FROM {with_run} "
        f"WHERE NOT EXISTS ({known})"
    )
    found = select(db, tuple[int, int], f"SELECT wanted.rowid, ({known}) FROM {with_run}")
    db.execute("DROP TABLE wanted")
    return {in_order[place - 1]: label for place, label in found}
