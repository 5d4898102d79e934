"""Serving does not depend on the companion, and the companion outlives a killed server."""

import os
import signal
from collections import Counter
from contextlib import closing, contextmanager

import psutil
import pytest

import inferpulse
from inferpulse.companion.store.incident_files import read_incident
from inferpulse.companion.store.journal_reader import JournalReader
from inferpulse.companion.store.query.selection import Search, Selection
from inferpulse.server.link import fact_log
from tests.companion.starting import Server
from tests.history.saved import SavedHistory
from tests.support import client
from tests.support.frames import ANSWER, TOKEN
from tests.support.inside import server_of
from tests.support.scripted_app import create_app
from tests.support.servers import UVICORN, ThreadServer
from tests.support.waiting import wait_until
from tests.workers import multi_worker
from tests.workers.multi_worker import frozen

ONE_SLOT = {"max_concurrent": 1, "max_queue": 0}
# Of `serve_admit_and_drain`.
ENDINGS = Counter({"completed": 3, "rejected": 2})


def serve_admit_and_drain(node):
    """It asks nothing that the companion answers."""
    assert node.post().text == "".join(ANSWER)
    flag = node.folder / f"go-{os.urandom(4).hex()}"
    script = [TOKEN, {"file": str(flag)}, *ANSWER[2:]]
    wait_until(lambda: node.health() == (200, "accepting", []))
    held = node.stream(script=script)
    assert held.status_code == 200
    assert node.post().status_code == 429
    assert node.health("/health/live")[0] == 200
    assert node.admin.post("/pulse/drain").json()["in_flight"] == 1
    assert node.health()[:2] == (503, "draining")
    assert node.post().status_code == 503
    flag.touch()
    assert held.read().endswith(b"[DONE]\n\n")
    assert node.admin.post("/pulse/drain?wait=true").json()["in_flight"] == 0
    node.admin.delete("/pulse/drain").raise_for_status()
    wait_until(lambda: node.health()[0] == 200)
    assert node.post().status_code == 200
    wait_until(lambda: node.health() == (200, "accepting", []))


def assert_exact(node, rounds):
    """In memory, and on disk once the server has stopped."""
    expected = {outcome: count * rounds for outcome, count in ENDINGS.items()}
    state = wait_until(lambda: "companion" not in (one := node.state())["node"]["warnings"] and one)
    assert +Counter(state["totals"]) == {"received": 5 * rounds, **expected}
    assert (state["companion"]["lost_facts"], state["events"]["internal_errors"]) == (0, {})
    assert state["incidents"] == []
    for outcome, count in expected.items():
        assert node.metric("inferpulse_requests_total", outcome=outcome) == count
    assert node.metric("gen_ai_server_request_duration_seconds_count") == 3 * rounds
    usage = node.usage()[None]
    assert (usage["requests"], usage["output_tokens"]) == (3 * rounds, 9 * rounds)
    node.terminate()
    node.process.wait(60)
    saved = SavedHistory(node.state_dir)
    rows = saved.requests(Search(limit=1000))["requests"]
    assert Counter(row["outcome"] for row in rows) == expected
    runs = saved.usage(Selection())["nodes"]
    assert sum(row["output_tokens"] for run in runs for row in run["tenants"]) == 9 * rounds
    assert saved.unclean_stops() == []


def test_a_stopped_companion_holds_nothing_up_and_misses_nothing(tmp_path):
    with Server(UVICORN, tmp_path, **ONE_SLOT) as node:
        serve_admit_and_drain(node.wait_until_ready())
        with frozen(node.companion_pid()):
            serve_admit_and_drain(node)
            state = node.state()
            assert "not answering" in state["node"]["warnings"]["companion"]
            assert state["totals"]["received"] == 10
            refused = node.admin.get("/pulse/usage")
            assert (refused.status_code, refused.json()["error"]["code"]) == (503, "no_companion")
        assert_exact(node, 2)


def test_a_companion_that_stays_stopped_is_replaced(tmp_path):
    with Server(UVICORN, tmp_path, **ONE_SLOT) as node:
        with frozen(hung := node.wait_until_ready().companion_pid()):
            serve_admit_and_drain(node)
            wait_until(lambda: node.companion_pid() != hung, 120)
        wait_until(lambda: not psutil.pid_exists(hung))
        assert_exact(node, 1)


def test_each_fact_counts_once_however_often_the_companion_is_killed(tmp_path):
    with Server(UVICORN, tmp_path, journal_dir=tmp_path / "journal", **ONE_SLOT) as node:
        serve_admit_and_drain(node.wait_until_ready())
        for _ in range(3):
            os.kill(pid := node.companion_pid(), signal.SIGKILL)
            serve_admit_and_drain(node)
            wait_until(lambda pid=pid: node.companion_pid() != pid, 60)
        assert_exact(node, 4)
    received = [e for e in JournalReader(tmp_path / "journal") if e["kind"] == "request_received"]
    assert len(received) == len({event["request_id"] for event in received}) >= 5


@pytest.mark.parametrize("starts_once", [False, True], ids=["never", "not again"])
def test_a_lone_worker_whose_companion_does_not_start_uses_a_thread(tmp_path, starts_once):
    with Server(UVICORN, tmp_path, can_start=starts_once, **ONE_SLOT) as node:
        serve_admit_and_drain(node.wait_until_ready())
        if starts_once:
            node.let_start(False)
            os.kill(node.companion_pid(), signal.SIGKILL)
        serve_admit_and_drain(node)
        wait_until(lambda: node.state()["companion"]["placement"] == "thread", 60)
        wait_until(lambda: "so a thread does its work" in node.log)
        assert "companion" in node.state()["node"]["fallbacks"]
        assert_exact(node, 2)


def test_workers_serve_with_no_companion_and_it_catches_up_when_it_starts(tmp_path):
    with Server(multi_worker.UVICORN, tmp_path, can_start=False, **ONE_SLOT) as node:
        multi_worker.wait_for_workers(node.wait_until_ready())
        serve_admit_and_drain(node)
        assert node.state()["companion"]["pid"] is None
        assert node.http.get("/metrics").status_code == 503
        node.let_start(True)
        wait_until(lambda: node.http.get("/metrics").status_code == 200, 60)
        assert_exact(node, 1)


@contextmanager
def started_here(folder):
    app = create_app()
    config = inferpulse.Config(admin_token=client.TOKEN, state_dir=folder, companion="process")
    pulse = inferpulse.instrument(app, config)
    with closing(ThreadServer(app)) as node:
        yield node, pulse


def test_facts_past_the_limit_are_counted_and_usage_says_that_it_is_short(tmp_path, monkeypatch):
    monkeypatch.setattr(fact_log, "MAX_KEPT_BYTES", 20_000)
    with started_here(tmp_path) as (node, pulse):
        link, sent = server_of(pulse).link, 0
        with frozen(node.companion_pid()):
            while not link.lost_facts:
                sent += node.post().status_code == 200
        state = wait_until(lambda: (one := node.state()).get("events") and one, 60)
        assert state["companion"]["lost_facts"] > 0
        assert (state["totals"]["completed"], state["in_flight"]) == (sent, 0)
        assert state["events"]["internal_errors"] == {}
        assert node.ended(node.post())["outcome"] == "completed"
        (problem,) = node.admin.get("/pulse/usage").json()["problems"]
        assert "facts were lost" in problem


def test_rows_that_wait_for_the_disk_outlive_the_companion(tmp_path):
    (tmp_path / "history").touch()  # so that no such folder can be made
    with started_here(tmp_path) as (node, pulse):
        for _ in range(3):
            node.post()
        assert node.admin.get("/pulse/requests?since=1h").json()["problems"]
        pulse.emit("device_ready", device="card")  # which brings a snapshot forward
        wait_until(lambda: list(server_of(pulse)._folder.glob("snapshot")))
        node.replace_companion()
        (tmp_path / "history").unlink()
    assert SavedHistory(tmp_path).requests(Search(limit=10))["matched"] == 3


@pytest.mark.parametrize("reporter", ["wire", "engine"])
def test_a_killed_server_leaves_its_incident_and_its_tokens_and_no_process(tmp_path, reporter):
    """The streams stop before the kill, so that the count does not depend on the machine's speed.
    `tests/contract` kills each engine's server in mid-stream."""
    token = [{"hook": "tokens"}, TOKEN] if reporter == "engine" else [TOKEN]
    with Server(UVICORN, tmp_path) as node:
        node.wait_until_ready()
        streams = [node.stream(script=[*token * 100, {"gate": "never"}]) for _ in range(60)]
        readers = [(line for line in stream.iter_lines() if line) for stream in streams]
        for lines in readers:
            assert sum(1 for _ in zip(range(100), lines, strict=False)) == 100
        companion = psutil.Process(node.companion_pid())
        assert node.admin.get("/pulse/requests?outcome=in_flight").json()["matched"] == 60
        node.process.kill()
        wait_until(lambda: has_ended(companion), 60)
        node.process.wait()
        assert [one for one in psutil.process_iter() if is_in_group(one, node.process.pid)] == []
    (incident,) = map(read_incident, node.state_dir.glob("incidents/*.json"))
    assert (incident["cause"], len(incident["requests"])) == ("unclean_stop", 60)
    saved = SavedHistory(node.state_dir)
    assert saved.unclean_stops() == []
    rows = saved.requests(Search(limit=1000))["requests"]
    assert [row["unfinished"] for row in rows] == [True] * 60
    counted = "output_tokens" if reporter == "engine" else "chunks"
    assert sum(row[counted] for row in rows) == 6000


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_in_group(process, group):
    try:
        return os.getpgid(process.pid) == group and not has_ended(process)
    except ProcessLookupError:
        return False
