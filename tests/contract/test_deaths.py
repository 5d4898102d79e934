"""Each test starts a server, and ends it badly."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import openai
import pytest

from inferpulse.companion.store.incident_files import read_incident
from inferpulse.companion.store.query.selection import Search
from tests.support.client import captured, ending, kinds
from tests.support.engine_server import MODEL, Controls
from tests.support.waiting import wait_until


@pytest.mark.engine_alone
def test_an_oom_in_mid_stream_fails_each_request_once_and_leaves_an_incident(engine, tmp_path):
    with engine.launch(tmp_path) as server:
        server.start()
        streams = [server.chat(stream=True, max_tokens=9000) for _ in range(2)]
        server.send_raw("whole", "/v1/completions", model=MODEL, prompt="Hi", max_tokens=9000)
        names = ("whole", *(stream.response for stream in streams))
        struck = {server.reached(one, "first_token_produced")["id"] for one in names}
        server.worker.write("fail_step", 1)
        for stream in streams:
            with pytest.raises(openai.APIError):
                list(stream)
        assert server.process.wait(60) == 1
        oom = server.events.wait_for("out_of_memory_condition").data
        assert (oom["requested_bytes"], set(oom["requests"])) == (2 * 2**30, struck)
        server.events.wait_for("fatal_native_failure", cause="out_of_memory")
        incident = server.incident()
    assert incident["summary"].startswith("Ran out of GPU memory asking for 2.0 GiB")
    assert incident["summary"].endswith("and the engine died; 3 requests were in flight.")
    for timeline in incident["requests"]:
        assert ending(timeline) == ("failed", "out_of_memory")
        assert kinds(timeline)[-2:] == ["generation_failed", "request_failed"]
    failed = server.history.requests(Search(limit=10, outcomes=frozenset({"failed"})))
    assert {one["id"] for one in failed["requests"]} == struck


@pytest.mark.without_hooks
def test_a_killed_scheduler_fails_liveness_and_its_stream_and_the_command(engine, tmp_path):
    with engine.launch(tmp_path) as server:
        stream = server.start().chat(stream=True, max_tokens=9000)
        server.reached(stream.response, "first_token_produced")
        started = server.processes()
        (scheduler,) = server.processes(engine.scheduler_process)
        scheduler.kill()
        with pytest.raises(openai.APIError):
            list(stream)
        assert server.events.wait_for("fatal_native_failure", timeout=30).data["cause"] == "unknown"
        assert "engine_dead" in server.events.wait_for("node_unavailable").data["reasons"]
        assert server.process.wait(60) == 1
        assert "The engine died." in server.log
        assert server.incident()["summary"].startswith("The engine died")
        assert server.incident()["summary"].endswith("1 request was in flight.")
        server.wait_until_gone(started)


@pytest.mark.without_hooks
def test_a_killed_api_server_leaves_no_process_to_hold_the_gpu(engine, tmp_path):
    with engine.launch(tmp_path) as server:
        server.wait_until_ready()
        started = server.processes()
        assert server.processes(engine.scheduler_process)
        server.process.kill()
        server.wait_until_gone(started)
        assert server.incident()["cause"] == "unclean_stop"


def test_a_kill_among_60_streams_leaves_their_tokens_in_history(engine, tmp_path):
    with engine.launch(tmp_path, kv_tokens=2**17, flags=[engine.slots_flag, 64]) as server:
        server.wait_until_ready()
        body = {"model": MODEL, "prompt": "Hi", "max_tokens": 2000, "ignore_eos": True}
        streams = [server.stream("/v1/completions", temperature=0, **body) for _ in range(60)]
        with ThreadPoolExecutor(60) as pool:
            counts = [pool.submit(count_words, stream) for stream in streams]
            steps, started = server.worker.steps, server.processes()
            wait_until(lambda: server.worker.steps > steps + 600, 120)
            server.process.kill()
            server.wait_until_gone(started)
        received = sum(count.result() for count in counts)
    (incident,) = map(read_incident, server.state_dir.glob("incidents/*.json"))
    assert (incident["cause"], len(incident["requests"])) == ("unclean_stop", 60)
    rows = server.history.requests(Search(limit=100))["requests"]
    assert received > 60 * 100
    assert sum(row["output_tokens"] for row in rows) >= 0.97 * received


def count_words(stream):
    """The scripted model writes one for each token."""
    words = 0
    with suppress(httpx.TransportError):
        for line in stream.iter_lines():
            words += json.loads(line[6:])["choices"][0]["text"].count(" ") if line else 0
    return words


@pytest.mark.engine_alone
def test_an_oom_at_start_up_leaves_an_incident(engine, tmp_path):
    Controls(tmp_path / "worker").write("fail_load", 1)
    with engine.launch(tmp_path) as server:
        assert server.process.wait(240) != 0
        incident = server.incident()
    assert incident["summary"].startswith("Ran out of GPU memory asking for 2.0 GiB")
    assert incident["summary"].endswith("and start-up failed.")
    events = captured(incident["events"] + incident["triggers"])
    assert events.of("resource_allocation_failed", resource="weights", cause="out_of_memory")
    assert events.of("backend_initialization_failed")


@pytest.mark.parametrize("fault", ["a bad flag", "a port in use"])
def test_any_other_failure_before_it_serves_leaves_an_incident(engine, tmp_path, fault):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = {"port": taken.getsockname()[1]}
        if fault == "a bad flag":
            options = {"flags": ["--reasoning-parser", "no-such-parser"]}
        with engine.launch(tmp_path, **options) as server:
            assert server.process.wait(240) != 0
            assert server.incident()["cause"] == "startup_failed"
