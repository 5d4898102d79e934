"""History folders, written without a server."""

import itertools
import json

import msgspec
import pytest

from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.history.backlog import row_for_history, was_refused
from inferpulse.companion.store.history.folder import REFUSED, SERVED, HistoryFolder
from inferpulse.companion.store.history.opening import add_folder
from inferpulse.companion.store.history.recovery import unrecorded_stops
from inferpulse.companion.store.history.runs import RunFile
from inferpulse.companion.store.history.writer import Writer
from inferpulse.companion.store.incident_files import FORMAT, VERSION, IncidentFolder
from inferpulse.companion.store.incident_requests import best_record
from inferpulse.companion.store.query.reader import Reader
from inferpulse.companion.store.query.requests import find, search
from inferpulse.companion.store.query.summary import summarize
from inferpulse.companion.store.query.usage import Grouping, read_usage
from inferpulse.schema.timeline import Timeline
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


def row_of(one):
    one = msgspec.convert(one, Timeline)
    return row_for_history(one, (one.tenant, one.model), 0, 0)


def save(state_dir, timelines, **options):
    return save_rows(state_dir, [row_of(one) for one in timelines], **options)


def save_rows(state_dir, rows, *, name="gpu-1", max_bytes=2**28, batch=1000):
    """As one run that stops cleanly. Returns its node id."""
    node = NodeIdentity(name, f"{next(_numbers):08x}")
    run_file = RunFile(node, node.id, 1, max_bytes)
    writer = Writer(HistoryFolder(state_dir / "history"), run_file)
    writer.announce()
    for row in rows:
        row.label = row.label._replace(node=name, node_id=node.id)
    for start in range(0, len(rows), batch):
        for is_refused, kind in enumerate((SERVED, REFUSED)):
            if some := [r for r in rows[start : start + batch] if was_refused(r) == is_refused]:
                writer.write(kind, some, {}, [], [])
    writer.close()
    run_file.remove()
    return node.id


class SavedHistory:
    """The queries' answers as JSON, from the files as they are at each call."""

    def __init__(self, state_dir):
        self._folder, self._incidents = (
            HistoryFolder(state_dir / "history"),
            IncidentFolder(state_dir),
        )
        self.problems = []

    def ask(self, query, *arguments):
        add_folder(reader := Reader(), self._folder)
        self.problems = reader.problems
        return json.loads(msgspec.json.encode(query(reader, *arguments)))

    def find(self, any_id):
        return self.ask(lambda reader: best_record(self._incidents, find(reader, any_id), any_id))

    def requests(self, wanted):
        return self.ask(search, wanted)

    def usage(self, selection, *by):
        return self.ask(read_usage, selection, Grouping(by or ("tenant",)))

    def summary(self, selection):
        return self.ask(summarize, selection)

    def unclean_stops(self):
        found = unrecorded_stops(self._folder, self._incidents)
        return [{"format": FORMAT, "v": VERSION, **one} for one in json.loads(json.dumps(found))]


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
