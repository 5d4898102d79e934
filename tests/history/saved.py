"""History folders, written without a server."""

import itertools
import json

import pytest

from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.history.folder import HistoryFolder
from inferpulse.companion.store.history.rows import row_from
from inferpulse.companion.store.history.runs import RunFile
from inferpulse.companion.store.history.writer import Writer
from tests.support.servers import ROOT

NOON = 1_772_366_400  # 2026-03-01T12:00Z
_numbers = itertools.count(1)


def timeline(at=NOON, **changes):
    number = next(_numbers)
    return {
        "id": f"{number:020x}",
        "client_id": f"caller-{number}",
        "response_id": f"chatcmpl-{number}",
        "node": "gpu-1",
        "received_at": at,
        "path": "/v1/chat/completions",
        "operation": "chat",
        "model": "tiny",
        "stream": True,
        "status_code": 200,
        "outcome": "completed",
        "ttft_s": 0.25,
        "duration_s": 1.0,
        "input_tokens": 7,
        "output_tokens": 3,
        "phases": [],
        "delays": [],
        "explanation": "Completed in 1.0 s.",
        **dict.fromkeys(("tenant", "priority", "reason", "time_per_output_token_s", "advice")),
        **dict.fromkeys(("predicted_ttft_s", "met_targets", "miss_cause", "cached_tokens")),
        **dict.fromkeys(("chunks", "preemptions", "unparsed", "longest_gap_s", "gpu_seconds")),
        **dict.fromkeys(("delayed_others_s", "energy_joules")),
        **changes,
    }


def save(state_dir, timelines, **options):
    rows = [row_from(one, one["tenant"] or "", 0) for one in timelines]
    return save_rows(state_dir, rows, **options)


def save_rows(state_dir, rows, *, name="gpu-1", max_bytes=2**28, batch=1000):
    """As one run that stops cleanly. Returns its node id."""
    node = NodeIdentity(name, f"{next(_numbers):08x}")
    run_file = RunFile(node, node.id, 1)
    writer = Writer(HistoryFolder(state_dir / "history"), run_file, max_bytes)
    for start in range(0, len(rows), batch):
        writer.write(rows[start : start + batch], {}, [], [])
    run_file.remove()
    return node.id


def save_format_1_incident(state_dir):
    saved = (ROOT / "tests/export/fixtures/format-1-incident.json").read_text()
    incident = json.loads(saved)
    (state_dir / "incidents").mkdir()
    (state_dir / f"incidents/incident-{incident['id']}.json").write_text(saved)
    return incident


def segments(state_dir):
    return sorted(state_dir.glob("history/requests-*.sqlite"))


def listed(node, /, **query):
    return node.admin.get("/pulse/requests", params=query).raise_for_status().json()


def answer(node, route, /, **query):
    return node.admin.get(f"/pulse/{route}", params=query).raise_for_status().json()


def callers(found):
    return [one["client_id"] for one in found["requests"]]


def rounded(value):
    """Equal to what has the same numbers, to the microsecond."""
    return json.loads(
        json.dumps(value), parse_float=lambda text: pytest.approx(float(text), abs=1e-6)
    )
