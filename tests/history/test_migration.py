"""The fixture is what the release before format 2 wrote for three runs, and what it answered."""

import json
import signal
import sqlite3
import subprocess
import sys
import tarfile
import threading
from contextlib import closing

import pytest

from inferpulse.companion.store.history.folder import HistoryFolder
from inferpulse.companion.store.history.migration import migrate
from inferpulse.companion.store.query.selection import Search, Selection
from tests.history.saved import SavedHistory, answer, rounded
from tests.support.servers import ROOT
from tests.support.waiting import wait_until

# It kills itself before one of the steps that change a file, or just after it.
KILLED = """
import os, pathlib, signal, sys, threading
from inferpulse.companion.store.history import migration
from inferpulse.companion.store.history.folder import HistoryFolder

left = int(sys.argv[2])
def step():
    global left
    if (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
def watched(work):
    return lambda *arguments: (step(), work(*arguments), step())
migration.add_rows, pathlib.Path.rename = watched(migration.add_rows), watched(pathlib.Path.rename)
migration.migrate(HistoryFolder(pathlib.Path(sys.argv[1])), threading.Event(), print)
"""


@pytest.fixture
def released(tmp_path):
    with tarfile.open(ROOT / "tests/export/fixtures/format-1-three-runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return json.loads((tmp_path / "answers.json").read_text())


def formats(state_dir):
    found = set()
    for path in state_dir.glob("history/[rt]*.sqlite"):
        with closing(sqlite3.connect(path)) as db:
            found.add(db.execute("PRAGMA user_version").fetchone()[0])
    return found


def assert_unchanged(state_dir, released):
    saved = SavedHistory(state_dir)
    found = {one["id"]: one for one in saved.requests(Search(limit=1000))["requests"]}
    assert len(found) == len(released["requests"]) > 500
    for old in released["requests"]:
        new = found[old["id"]] if "events" not in old else saved.find(old["id"])
        assert {name: new[name] for name in old} == rounded(old)
    runs = {run["node_id"]: run for run in saved.usage(Selection())["nodes"]}
    assert runs.keys() == {run["node_id"] for run in released["usage"]}
    for run in released["usage"]:
        rows = {row["tenant"]: row for row in runs[run["node_id"]]["tenants"]}
        assert len(rows) == len(run["tenants"])
        for old in run["tenants"]:
            assert {name: rows[old["tenant"]][name] for name in old} == rounded(old)
    assert saved.problems == []


def test_it_is_read_as_it_is_and_a_server_rewrites_it_with_every_field_and_total(
    serve, tmp_path, released
):
    before = {path: path.read_bytes() for path in tmp_path.glob("history/*")}
    assert_unchanged(tmp_path, released)
    summary = SavedHistory(tmp_path).summary(Selection())["total"]
    assert {path: path.read_bytes() for path in tmp_path.glob("history/*")} == before
    node = serve(state_dir=tmp_path)
    wait_until(lambda: formats(tmp_path) == {2})
    assert_unchanged(tmp_path, released)
    after = answer(node, "summary", until=summary["last_at"] + 60)["total"]
    assert after | {"events": []} == rounded(summary | {"events": []})
    assert summary["events"][0] in after["events"]


@pytest.mark.parametrize("steps", range(6, 12))
def test_a_kill_at_any_step_spoils_nothing(tmp_path, released, steps):
    folder = HistoryFolder(tmp_path / "history")
    done = subprocess.run([sys.executable, "-c", KILLED, folder.path, str(steps)], timeout=120)
    assert (done.returncode, formats(tmp_path)) == (-signal.SIGKILL, {1, 2})
    assert_unchanged(tmp_path, released)
    migrate(folder, threading.Event(), pytest.fail)
    assert (formats(tmp_path), folder.files(".requests*")) == ({2}, [])
    assert_unchanged(tmp_path, released)
