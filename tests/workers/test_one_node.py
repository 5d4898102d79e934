"""Whichever worker answers, it answers for all."""

import concurrent.futures
import json
import socket

import pytest

from tests.support.client import ending
from tests.support.waiting import free_port, wait_until
from tests.workers.multi_worker import SERVERS, UVICORN, multi_worker_server, read_until


@pytest.mark.parametrize("command", SERVERS.values(), ids=SERVERS)
def test_totals_lookups_and_a_drain_cover_every_worker(command, tmp_path):
    with multi_worker_server(command, tmp_path) as node:
        _, one, other = node
        answers = [
            worker.post(request_headers={"x-request-id": "twice"}) for worker in (one, other)
        ]
        other.ended(other.post(json={}, status=500))  # its outcome follows its last byte
        for worker in (one, other):
            state = worker.state()
            assert [state["totals"][n] for n in ("received", "completed", "failed")] == [3, 2, 1]
            assert worker.metric("inferpulse_requests_total", outcome="completed") == 2
            assert worker.metric("gen_ai_server_request_duration_seconds_count") == 3
            assert worker.metric("inferpulse_tokens_total", type="output") == 6
            assert worker.metric("inferpulse_workers", state="working") == 2
            assert [ending(worker.timeline(answer)) for answer in answers] == [
                ("completed", "stop")
            ] * 2
            assert worker.timeline("twice")["id"] == answers[1].headers["x-pulse-request-id"]
            listed = worker.admin.get("/pulse/requests?outcome=completed&limit=1").json()
            assert (listed["matched"], len(listed["requests"])) == (2, 1)
            assert listed["requests"][0]["id"] == answers[1].headers["x-pulse-request-id"]
        assert one.state()["instance"] == other.state()["instance"]

        running = other.begin("running")
        one.reached("running", "first_token_produced")
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(one.admin.post, "/pulse/drain?wait=true")
            wait_until(lambda: other.health()[1] == "draining")
            assert not waiting.done()
            other.open_gate("go")
            report = waiting.result(20).json()
        assert (report["in_flight"], report["finished"], report["cut"]) == (0, 1, 0)
        assert running.getresponse().read().endswith(b"[DONE]\n\n")

        other.admin.delete("/pulse/drain")
        assert (one.health()[0], one.post().status_code) == (200, 200)
        assert [worker.state()["events"]["internal_errors"] for worker in node] == [{}] * 3


def test_the_limit_and_the_queue_are_the_nodes_and_the_queue_is_served_in_order(tmp_path):
    with multi_worker_server(UVICORN, tmp_path, max_concurrent=2, max_queue=2) as (_, one, other):
        for name, worker, gate in [("a", one, "a"), ("b", one, "b")]:
            worker.begin(name, script=[{"gate": gate}])
            one.reached(name, "request_admitted")
        for name, worker in [("first", other), ("second", one)]:
            worker.begin(name)
            one.reached(name, "request_queued")
        assert [worker.post().status_code for worker in (one, other)] == [429, 429]
        capacity = other.state()["capacity"]
        assert (capacity["free_requests"], capacity["queued"], capacity["headroom"]) == (0, 2, 0)

        one.open_gate("a")
        one.reached("first", "request_admitted")
        assert one.timeline("second")["phases"][0]["open"]
        other.open_gate("go")
        one.reached("second", "request_admitted")


def test_a_fault_in_one_worker_is_the_nodes_and_so_are_its_engines(tmp_path):
    port = free_port()
    with multi_worker_server(UVICORN, tmp_path, agent_port=port) as (_, one, other):
        frames = other.events("family=node")
        (tmp_path / f"broken-{one.pid}").touch()
        wait_until(lambda: other.health() == (503, "unavailable", ["check_failed"]))
        assert other.state()["node"]["failed_checks"] == ["weights"]
        (tmp_path / f"broken-{one.pid}").unlink()
        wait_until(lambda: other.health()[0] == 200)
        seen = read_until(frames, "node_accepting_requests")
        one.admin.post("/pulse/drain")
        kinds = [event["kind"] for _, event in seen + read_until(frames, "node_draining")]
        assert [kind for kind in kinds if kind.startswith("node_")] == [
            "node_unavailable",
            "node_accepting_requests",
            "node_draining",
        ]
        other.admin.delete("/pulse/drain")

        for worker, usage in ((one, 0.2), (other, 0.6)):
            worker.begin()
            worker.http.post("/engine/describe", json={"batch_slots": 8})
            worker.http.post("/engine/step", json={"running": 3, "kv_usage": usage})
        wait_until(lambda: one.state()["engine"]["running"] == 6)
        state = one.state()
        assert (state["capacity"]["free_batch_slots"], state["cache"]["usage_ratio"]) == (10, 0.4)
        assert "agent_port" not in state["node"]["warnings"]
        with socket.create_connection(("127.0.0.1", port), 20) as agent:
            assert agent.recv(100) == b"up ready 60%\n"

        one.http.post("/engine/died", json={})
        wait_until(lambda: other.health("/health/live")[0] == 503)
        assert other.post().status_code == 503
        (incident,) = wait_until(lambda: other.state()["incidents"])
        assert other.admin.get(f"/pulse/incidents/{incident['id']}").json()["pid"] == one.pid


def test_the_event_stream_has_every_worker_and_resumes_on_any(tmp_path):
    with multi_worker_server(UVICORN, tmp_path) as (_, one, other):
        only = "kind=request_received,request_completed"
        frames = one.events(only)
        ids = [worker.post().headers["x-pulse-request-id"] for worker in (other, one)]
        seen = read_until(frames, "request_completed") + read_until(frames, "request_completed")
        assert sorted(event["request_id"] for _, event in seen) == sorted(ids * 2)

        missed = [worker.post().headers["x-pulse-request-id"] for worker in (one, other, one)]
        resumed = other.events(only, last_id=seen[-1][0])
        replayed = [next(resumed)[1] for _ in range(6)]
        for request_id in missed:
            kinds = [event["kind"] for event in replayed if event["request_id"] == request_id]
            assert kinds == ["request_received", "request_completed"]
        assert next(other.events(only, last_id="0123abcd-7"))[1]["reason"] == "restarted"

        other.begin("theirs")
        one.reached("theirs", "first_token_produced")
        followed = one.events("request_id=theirs")
        other.open_gate("go")
        assert read_until(followed, "request_completed")


def test_two_servers_and_two_apps_stay_apart_and_a_drain_does_not_outlive_a_restart(tmp_path):
    command = [str(word).replace("steerable_app", "two_apps") for word in UVICORN]
    with (
        multi_worker_server(command, tmp_path) as (server, one, other),
        multi_worker_server(UVICORN, tmp_path) as (apart, *_),
    ):
        one.post()
        for worker in (one, other):
            worker.admin.get("/inner/pulse/state")
        assert other.admin.get("/inner/pulse/state").json()["totals"]["received"] == 0
        assert (other.state()["totals"]["received"], apart.state()["totals"]["received"]) == (1, 0)
        one.admin.post("/pulse/drain")
        assert (other.health()[0], apart.health()[0]) == (503, 200)
        assert other.health("/inner/health")[0] == 200
    with multi_worker_server(command, tmp_path, port=server.port) as (_, one, other):
        assert (other.health()[0], one.state()["totals"]["received"]) == (200, 0)


def test_a_back_end_gets_the_nodes_figures_once(collector, tmp_path):
    with multi_worker_server(
        UVICORN, tmp_path, endpoint=collector.endpoint, export_interval=0.1
    ) as (
        _,
        one,
        other,
    ):
        for worker in (one, other, other):
            worker.post()
        other.begin()

        def summed(name):
            return sum(collector.newest_by_instance(name).values())

        wait_until(lambda: summed("inferpulse.requests_received") == 4)
        wait_until(lambda: summed("inferpulse.requests_in_flight") == 1)
        wait_until(lambda: summed("inferpulse.requests") == 3)
        assert collector.newest_by_instance("inferpulse.requests") == {one.state()["instance"]: 3}
        assert summed("inferpulse.node_status") == 1


def test_a_drain_waits_for_and_names_another_workers_untracked_request(tmp_path):
    with multi_worker_server(UVICORN, tmp_path) as (_, busy, other):
        connection = busy.connection()
        body = json.dumps({"script": ["a", {"gate": "go"}]})
        connection.request("POST", "/predict", body, {"content-type": "application/json"})
        connection.getresponse()
        report = other.admin.post("/pulse/drain?wait=true&timeout=0").json()
        assert report["remaining"] == ["POST /predict"]
        other.admin.delete("/pulse/drain")
        with concurrent.futures.ThreadPoolExecutor() as pool:
            waiting = pool.submit(other.admin.post, "/pulse/drain?wait=true")
            wait_until(lambda: busy.health()[1] == "draining")
            assert not waiting.done()
            busy.open_gate("go")
            assert waiting.result(30).json()["remaining"] == []


def test_a_failed_app_check_clears_though_every_probe_reaches_another_worker(tmp_path):
    with multi_worker_server(UVICORN, tmp_path, app_health_path="/own-health") as (_, sick, probed):
        (marker := tmp_path / f"unhealthy-{sick.pid}").touch()
        wait_until(lambda: sick.health()[0] == probed.health()[0] == 503)
        marker.unlink()
        wait_until(lambda: probed.health()[0] == 200)
