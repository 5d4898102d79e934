"""Workers that die, hang or are replaced."""

import concurrent.futures
import contextlib
import os
import signal
import sys
import threading

import httpx
import pytest

from tests.support import fake_nvml
from tests.support.client import CHAT
from tests.support.frames import ANSWER
from tests.support.waiting import wait_until
from tests.workers.multi_worker import (
    GUNICORN,
    SERVERS,
    UVICORN,
    frozen,
    multi_worker_server,
    read_until,
    wait_for_workers,
)

CLOSE = {"connection": "close"}
RISING = ("_total", "_count", "_sum", "_bucket")


def counters(client):
    lines = (line.rpartition(" ") for line in client.http.get("/metrics").text.splitlines())
    return {
        name: float(value)
        for name, _, value in lines
        if name.partition("{")[0].endswith(RISING) and not name.startswith("#")
    }


def test_a_killed_worker_takes_no_totals_with_it_and_leaves_no_gauges_or_slots(tmp_path):
    command = [sys.executable, "-m", "tests.workers.mended_uvicorn", *UVICORN[1:]]
    with multi_worker_server(command, tmp_path, max_concurrent=2) as (server, victim, survivor):
        frames = survivor.events("kind=warning_raised")
        for number in range(100):
            assert (victim, survivor)[number % 2].post().status_code == 200
        for name in ("a", "b"):
            victim.begin(name)
            survivor.reached(name, "first_token_produced")
        victim.http.post("/engine/step", json={"running": 2})
        wait_until(lambda: survivor.metric("inferpulse_engine_running_sequences") == 2)
        assert survivor.post().status_code == 429
        before = counters(victim)
        victim.kill()

        def settled():
            now = counters(survivor)
            assert all(now[name] >= value for name, value in before.items())
            return survivor.metric("inferpulse_requests_in_flight") == 0

        wait_until(settled)
        totals = survivor.state()["totals"]
        assert [totals[n] for n in ("received", "completed", "failed")] == [103, 100, 2]
        assert survivor.metric("inferpulse_requests_total", reason="worker_died") == 2
        assert survivor.metric("inferpulse_engine_running_sequences") is None
        assert survivor.post().status_code == 200
        others = (frame for _, frame in frames if "untracked:" not in str(frame))
        told = [next(others) for _ in range(2)]
        assert {"kind": "gap", "reason": "worker_gone", "lost": None} in told
        assert f"worker {victim.pid} died with 2 requests in flight" in str(told)

        survivor.admin.post("/pulse/drain")
        workers = wait_for_workers(server, without=[victim.pid])
        assert [(w.health()[1], w.post().status_code) for w in workers] == [("draining", 503)] * 2
        for worker in workers:
            now = counters(worker)
            assert all(now[name] >= value for name, value in before.items())
            assert worker.metric("gen_ai_server_request_duration_seconds_count") == 101


def test_a_hung_worker_holds_up_no_answer_and_gives_up_its_slots_until_it_is_back(tmp_path):
    with multi_worker_server(UVICORN, tmp_path, max_concurrent=1, stall_timeout=2) as (
        _,
        sleeper,
        other,
    ):
        held = sleeper.begin("held", script=[], before=[{"gate": "go"}], json={})
        other.reached("held", "request_admitted")
        assert other.post().status_code == 429
        with frozen(sleeper.pid):
            assert other.state()["totals"]["received"] == 2
            assert other.timeline("held")["outcome"] is None
            assert "1 of the node's workers did not" in other.admin.get("/pulse/requests/none").text
            assert other.admin.get("/pulse/requests").json()["silent_workers"] == 1
            wait_until(lambda: other.post().status_code == 200)
            assert (other.health()[0], other.metric("inferpulse_workers", state="hung")) == (200, 1)
            wait_until(lambda: "worker_hung" in other.state()["node"]["warnings"])
            frames = other.events("kind=request_completed")
            assert other.admin.post("/pulse/drain?wait=true").json()["in_flight"] == 1
        wait_until(lambda: sleeper.health()[1] == "draining")
        sleeper.open_gate("go")
        answer = held.getresponse()
        assert next(frames)[1]["request_id"] == answer.headers["x-pulse-request-id"]
        wait_until(lambda: not other.state()["node"]["warnings"])

        # With only its event loop blocked, its requests can still be looked at.
        other.admin.delete("/pulse/drain")
        sleeper.begin("blocking", before=[{"block": True}])
        other.reached("blocking", "request_admitted")
        wait_until(lambda: other.post().status_code == 200)
        assert other.timeline("blocking")["outcome"] is None


def test_the_devices_are_read_once_and_their_faults_outlast_workers_and_the_companion(
    fake_nvml_library, tmp_path
):
    cards = fake_nvml.SharedCards(fake_nvml_library, tmp_path)
    with multi_worker_server(UVICORN, tmp_path, env=cards.env, gpu_interval=0.05, devices="0") as (
        _,
        first,
        other,
    ):
        wait_until(lambda: all(w.metric("hw_temperature_celsius") == 61 for w in (first, other)))
        frames = other.events("family=resource&replay=true")
        cards.gpus[0].xid = 13
        wait_until(lambda: other.metric("inferpulse_gpu_xids_total") == 1)
        cards.gpus[0].error = fake_nvml.LOST
        kinds = [event["kind"] for _, event in read_until(frames, "device_lost")]
        assert (kinds.count("device_selected"), kinds.count("device_ready")) == (1, 1)
        for worker in (first, other):
            wait_until(lambda w=worker: w.health() == (503, "unavailable", ["device_lost"]))

        first.kill()
        wait_until(lambda: "worker_died" in other.state()["node"]["warnings"])
        other.replace_companion()
        assert other.health() == (503, "unavailable", ["device_lost"])
        (card,) = other.state()["devices"]
        assert (card["status"], card["id"][:4]) == ("lost", "GPU-")
        cards.gpus[0].error, cards.gpus[0].temperature = 0, 70
        wait_until(lambda: other.metric("hw_temperature_celsius") == 70)
        wait_until(lambda: other.health() == (200, "accepting", []))
        assert other.metric("inferpulse_gpu_xids_total") == 1


@pytest.mark.parametrize("name", ["uvicorn", "preloaded"])
def test_sigterm_drains_all_workers_until_the_last_stream_has_ended(name, tmp_path):
    with multi_worker_server(SERVERS[name], tmp_path) as (server, idle, busy):
        running, frames = busy.begin().getresponse(), idle.events("family=node")
        server.terminate()
        for worker in (idle, busy):
            wait_until(lambda worker=worker: worker.health()[1] == "draining")
        assert idle.post().status_code == 503
        busy.open_gate("go")
        assert running.read().endswith(b"[DONE]\n\n")
        events = [event for _, event in frames if event["kind"].startswith("node_")]
        assert [event["kind"] for event in events] == ["node_draining", "node_stopped"]
        assert events[-1]["data"] == {"finished": 1, "cut": 0}
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("name", ["uvicorn", "gunicorn"])
def test_a_reload_refuses_nothing_and_keeps_the_totals(name, tmp_path):
    with multi_worker_server(SERVERS[name], tmp_path) as (server, first, second):
        gate = tmp_path / "go"
        script = [ANSWER[0], {"file": str(gate)}, *ANSWER]
        running = [worker.begin(script=script).getresponse() for worker in (first, second)]
        done, statuses, answers, dropped = threading.Event(), [], [], []

        def keep_asking():
            with httpx.Client(base_url=server.url, headers=CLOSE, trust_env=False, timeout=60) as c:
                while not done.wait(0.02):
                    try:
                        statuses.append(c.get("/health").status_code)
                        answers.append(c.post(CHAT, json={}).status_code)
                    except (httpx.ReadError, httpx.RemoteProtocolError) as error:
                        dropped.append(error)

        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            asking = pool.submit(keep_asking)
            try:
                server.process.send_signal(signal.SIGHUP)
                wait_until(lambda: "Shutting down" in server.log, 60)
                asked = len(statuses)
                wait_until(lambda: len(statuses) > asked + 10 or asking.done(), 60)
                gate.touch()
                assert all(answer.read().endswith(b"[DONE]\n\n") for answer in running)
                wait_until(lambda: server.log.count("Finished server process") == 2, 60)
            finally:
                done.set()
            asking.result()
        assert {*statuses, *answers} == {200}
        # Uvicorn, as it stops, drops a connection that it has accepted and not yet read.
        assert len(dropped) <= 2
        state = wait_for_workers(server, without=[first.pid, second.pid])[0].state()
        assert state["totals"]["received"] == state["totals"]["completed"] == len(answers) + 2
        assert state["node"]["warnings"] == {}


def test_a_worker_at_its_limit_of_requests_leaves_quietly_though_it_holds_a_stream(tmp_path):
    with multi_worker_server([*GUNICORN, "--max-requests", "60"], tmp_path) as (
        server,
        worn,
        other,
    ):
        held, frames = worn.events("family=node"), other.events("family=node")
        with contextlib.suppress(httpx.TransportError):
            wait_until(lambda: worn.http.get("/pid").json() != worn.pid)
        assert not [event for _, event in held if event["kind"].startswith("node_")]
        wait_until(lambda: "Finished server process" in server.log)
        other.admin.post("/pulse/drain")
        kinds = [event["kind"] for _, event in read_until(frames, "node_draining")]
        assert [kind for kind in kinds if kind.startswith(("node_", "gap"))] == ["node_draining"]


def test_a_retiring_workers_checks_and_deadline_stay_its_own(tmp_path):
    with multi_worker_server(UVICORN, tmp_path) as (server, leaving, staying):
        gate = tmp_path / "go"
        running = leaving.begin(script=[ANSWER[0], {"file": str(gate)}, *ANSWER]).getresponse()
        os.kill(leaving.pid, signal.SIGTERM)
        wait_until(lambda: "Shutting down" in server.log)
        (tmp_path / f"broken-{leaving.pid}").touch()
        wait_until(lambda: staying.state()["node"]["failed_checks"])
        assert staying.health()[0] == 200

        frames = staying.events("kind=request_timed_out,request_completed")
        staying.admin.post("/pulse/drain?timeout=2").raise_for_status()
        staying.admin.delete("/pulse/drain").raise_for_status()
        resumed_at = staying.state()["time"]
        wait_until(lambda: staying.state()["time"] > resumed_at + 2.5)
        gate.touch()
        assert next(frames)[1]["kind"] == "request_completed"
        assert running.read().endswith(b"[DONE]\n\n")


def test_a_stop_just_after_a_worker_was_replaced_is_still_a_drain(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import os, signal\n"
        "from tests.workers.app import steerable_app\n"
        "if os.path.exists('load-for-ever'):\n"
        "    open('loading', 'w').close(), signal.pause()\n"
    )
    command = [str(word).replace("tests.workers.app", "slow") for word in GUNICORN]
    with multi_worker_server(command, tmp_path) as (server, victim, busy):
        running = busy.begin().getresponse()
        (tmp_path / "load-for-ever").touch()
        victim.kill()
        wait_until((tmp_path / "loading").exists)
        server.terminate()
        wait_until(lambda: busy.health()[1] == "draining")
        busy.open_gate("go")
        assert running.read().endswith(b"[DONE]\n\n")
