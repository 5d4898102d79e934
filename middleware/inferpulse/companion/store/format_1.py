"""Reads a history file of format 1, by showing it as the tables of today. It blocks.

Queries read such a file through these views, and a server rewrites it from them.
"""

import sqlite3

import msgspec

from inferpulse.companion.store.cache_rows import CACHE_COLUMNS
from inferpulse.companion.store.database import as_json, select
from inferpulse.companion.store.rows import (
    USAGE_COLUMNS,
    DelayRow,
    Detail,
    Row,
    read_rows,
    usage_by_period,
)

# A cause was stored as its place here.
_CAUSES = (
    *("other_prefill", "batch_full", "kv_full", "admission", "preempted", "engine_pause"),
    *("server_busy", "gpu_throttled", "slow_client", "unexplained"),
)
# A culprit in its victim's process was stored without the rest of its id.
_OWN_PART = 12


def _text(column: str) -> str:
    return f"(SELECT text FROM texts WHERE number = {column})"


# Totals have a node's name and id, where rows have a number. Theirs are numbered below zero.
_VIEWS = f"""
CREATE TEMP VIEW runs (run, node, node_id) AS SELECT number, name, id FROM nodes
    UNION ALL SELECT -min(rowid), node, node_id FROM main.totals GROUP BY node, node_id;
CREATE TEMP TABLE row_labels AS
    SELECT DISTINCT node, outcome, tenant, model, usage_tenant FROM ROWS;
CREATE INDEX temp.by_numbers ON row_labels (tenant, node, outcome, model, usage_tenant);
CREATE TEMP TABLE labels (label INTEGER PRIMARY KEY, run, outcome, tenant, model, usage_tenant,
    usage_model);
INSERT INTO labels SELECT rowid, node, {_text("outcome")}, {_text("tenant")}, {_text("model")},
    nullif({_text("usage_tenant")}, ''),
    iif({_text("outcome")} = 'rejected', NULL, {_text("model")}) FROM row_labels;
CREATE TEMP TABLE old_totals AS SELECT *,
    -min(rowid) OVER (PARTITION BY node, node_id) AS run,
    -min(rowid) OVER (PARTITION BY node, node_id, tenant) AS label FROM main.totals;
INSERT INTO labels SELECT DISTINCT label, run, NULL, NULL, NULL, nullif(tenant, ''), NULL
    FROM old_totals;
CREATE TEMP VIEW totals ({USAGE_COLUMNS}) AS SELECT label, first_at, first_at, last_at, requests,
    input_tokens, output_tokens, cached_tokens, gpu_time, energy,
    iif(input_tokens IS NULL OR output_tokens IS NULL, requests, 0) FROM old_totals;
CREATE TEMP VIEW requests AS SELECT rowid AS number,
    (SELECT rowid FROM row_labels AS l WHERE l.tenant IS r.tenant AND l.node IS r.node
        AND l.outcome IS r.outcome AND l.model IS r.model AND l.usage_tenant IS r.usage_tenant
    ) AS label,
    received_at, 0 AS seq, duration, ttft, token_time, {_text("reason")} AS reason, met_targets,
    {_text("miss_cause")} AS miss_cause, input_tokens, output_tokens, cached_tokens, gpu_time,
    energy, input_tokens IS NULL OR (output_tokens IS NULL
        AND json_extract({_text("layout")}, '$[0][1]') != 'embeddings') AS uncounted,
    iif(delays IS NULL, 0, json_array_length(old_delays(delays, id, NULL))) AS delay_count,
    id, client_id, response_id, NULL AS session,
    old_detail({_text("layout")}, numbers, {_text("advice")}, delayed_others) AS detail
    FROM ROWS AS r;
CREATE TEMP VIEW delays (number, place, cause, lost, start, culprit, culprit_tenant) AS
    SELECT r.rowid, key, {", ".join(f"json_extract(value, '$[{n}]')" for n in range(5))}
    FROM ROWS AS r, json_each(old_delays(r.delays, r.id, {_text("r.tenant")}));
CREATE TEMP VIEW usage ({USAGE_COLUMNS}) AS {usage_by_period(0)};
CREATE TEMP VIEW events (run, time, event) AS SELECT node, time, event FROM main.events;
CREATE TEMP TABLE cache (number, {CACHE_COLUMNS});
CREATE TEMP TABLE summaries (tenant, run, first_row, last_row, first_at, last_at, summary);
CREATE TEMP TABLE whole_runs (run, last_row, summary);
CREATE TEMP VIEW file (turn, writer, max_bytes, counted_bytes) AS SELECT 0, NULL, NULL, NULL
"""


def show_as_current(db: sqlite3.Connection, rows: str = "requests") -> None:
    """Temporary tables hide a file's own of the same name, and change nothing in it."""
    db.create_function("old_detail", 4, _detail, deterministic=True)
    db.create_function("old_delays", 3, _delays, deterministic=True)
    for statement in _VIEWS.replace("ROWS", f"main.{rows}").split(";"):
        db.execute(statement)


def rows_in_flight(db: sqlite3.Connection) -> list[Row]:
    show_as_current(db, "in_flight")
    return read_rows(db, [n for (n,) in select(db, tuple[int], "SELECT number FROM requests")])


def _detail(layout: str, numbers: bytes, advice: str | None, delayed_others: int | None) -> bytes:
    """`layout` has what many requests shared, and `numbers` fills it in."""
    fields, phases, words = msgspec.json.decode(layout)
    events, (chunks, preemptions), (predicted, gap), times, figures = msgspec.msgpack.decode(
        numbers
    )
    starts, lengths = times[::2], times[1::2]
    sentence = zip(words, [*figures.split(), ""], strict=True)
    values = [
        *(*fields, predicted, delayed_others, preemptions),
        [(n, i, at, took, o) for (n, i, o), at, took in zip(phases, starts, lengths, strict=True)],
        *("".join(text + figure for text, figure in sentence), advice, events, chunks, gap),
    ]
    return msgspec.convert(values, Detail).compressed()


def _delays(packed: bytes | None, request_id: str, tenant: str | None) -> str:
    values, delays = msgspec.msgpack.decode(packed) if packed else [], list[DelayRow]()
    # A tenant that had come up before was stored as its place here.
    tenants = [None, tenant]
    for at in range(0, len(values), 5):
        cause, lost, start, culprit, name = values[at : at + 5]
        if isinstance(culprit, bytes):
            culprit = culprit.hex() + request_id[_OWN_PART:]
        tenants.append(tenants[name] if isinstance(name, int) else name)
        delays.append((_CAUSES[cause], lost, start, culprit, tenants[-1]))
    return as_json(delays)
