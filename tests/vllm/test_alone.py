"""vLLM with `admin_port` and no middleware. `tests/contract` has more, marked `engine_alone`."""

import socket
import sys

import grpc
import httpx
import pytest

from inferpulse.companion.store.query.selection import Search
from tests.cli.running import run_in_process
from tests.support.client import ending
from tests.support.engine_server import HELLO, MODEL
from tests.support.servers import BIN
from tests.support.vllm_server import SCRIPTED, VllmAloneServer, VllmServer
from tests.support.waiting import free_port
from tests.vllm.with_grpc import GRPC_PACKAGES

PLAIN = [BIN / "vllm", "serve", MODEL, *SCRIPTED]
RUST = {"VLLM_USE_RUST_FRONTEND": "1"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The last test that uses it stops it."""
    folder, settings = tmp_path_factory.mktemp("alone"), {"first_token_target": 600}
    with VllmAloneServer(
        PLAIN, folder, env=RUST, preloaded=True, max_concurrent=1, **settings
    ) as node:
        yield node.start()


def saved(server):
    return server.history.requests(Search(limit=100))["requests"]


def test_a_request_is_found_by_its_callers_id_and_by_the_responses(server):
    answer = server.chat("mine-7", n=3, max_tokens=4, extra_body={"session_id": "talk"})
    timeline = server.ended("mine-7")
    assert server.timeline(answer.id)["id"] == timeline["id"]
    assert (*ending(timeline), timeline["met_targets"]) == ("completed", "length", True)
    counts = timeline["input_tokens"], timeline["output_tokens"]
    assert counts == (answer.usage.prompt_tokens, answer.usage.completion_tokens)
    assert (timeline["operation"], timeline["model"], timeline["session"]) == (
        "chat",
        MODEL,
        "talk",
    )
    assert timeline["path"] is timeline["status_code"] is timeline["tenant"] is None
    shown = run_in_process("explain", "--url", server.admin_url, "mine-7")
    assert (shown.code, "to the first token" in shown.out) == (0, True)


def test_a_stop_string_and_a_client_that_leaves_are_alike_and_neither_is_a_miss(server):
    server.chat("stopped", stop=["seven"], max_tokens=900)
    with server.chat("left", stream=True, max_tokens=900):
        server.reached("left", "first_token_produced")
    for timeline in map(server.ended, ("stopped", "left")):
        assert (*ending(timeline), timeline["met_targets"]) == ("cancelled", "aborted", None)
        assert "at a stop string or because the client left" in timeline["explanation"]
        assert 0 < timeline["output_tokens"] < 900
    assert server.state()["totals"]["failed"] == 0
    server.assert_clean()


def test_the_admin_port_says_what_it_cannot_do(server):
    received = server.state()["totals"]["received"]
    assert server.admin.post("/v1/chat/completions", json={}).status_code == 404
    assert server.admin.post("/pulse/drain").json()["error"]["code"] == "no_drain"
    refused = run_in_process("drain", "--url", server.admin_url)
    assert (refused.code, "so it cannot drain" in refused.err) == (1, True)
    assert httpx.get(f"{server.admin_url}/pulse/state").status_code == 401
    assert "inferpulse_requests_total" in httpx.get(f"{server.admin_url}/metrics").text
    state = server.state()
    assert (state["totals"]["received"], state["capacity"]["max_concurrent"]) == (received, None)
    assert "max_concurrent cannot apply" in state["node"]["fallbacks"]["request_settings"]
    assert "watches the engine alone" in run_in_process("doctor", "--url", server.admin_url).out


def test_a_killed_admin_server_is_replaced_and_no_stream_notices(server):
    with server.worker.frozen(after_steps=3):
        stream = server.chat(stream=True, max_tokens=50)
        (first,) = server.processes("admin_server")
        first.kill()
        server.wait_until_gone([first])
        server.wait_until_watched()
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert server.ended(server.chat(max_tokens=3).id)["output_tokens"] == 3


def test_sigterm_is_no_incident_and_history_is_whole_when_vllm_has_exited(server):
    started, incidents = server.processes(), len(server.incidents())
    server.chat("last", max_tokens=3)
    server.terminate()
    assert server.process.wait(60) == 0
    assert (saved(server)[0]["client_id"], len(server.incidents())) == ("last", incidents)
    server.wait_until_gone(started)


@pytest.mark.parametrize("victim", ["EngineCore", "vllm-rs", "vllm serve"])
def test_a_kill_is_an_incident_and_leaves_nothing_running(tmp_path, victim):
    with VllmAloneServer(PLAIN, tmp_path, env=RUST, preloaded=True) as server:
        server.wait_until_ready().send_raw("struck", model=MODEL, messages=HELLO, max_tokens=900)
        server.reached("struck", "first_token_produced")
        started = server.processes()
        with server.worker.frozen():
            (server.process if victim == "vllm serve" else server.processes(victim)[0]).kill()
            server.wait_until_gone(started)
    who = "The engine's front end" if victim == "vllm-rs" else "The engine"
    assert server.incident()["summary"].startswith(f"{who} died")
    assert [ending(one) for one in saved(server)] == [("failed", "engine_dead")]


def test_pythons_grpc_server(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(GRPC_PACKAGES)
    from smg_grpc_proto import vllm_engine_pb2, vllm_engine_pb2_grpc

    command = [sys.executable, "-m", "tests.vllm.with_grpc", "serve", MODEL, *SCRIPTED, "--grpc"]
    with VllmAloneServer(command, tmp_path, preloaded=True) as server:
        server.wait_until_watched()
        request = vllm_engine_pb2.GenerateRequest(request_id="by-grpc", stream=True)
        request.tokenized.input_ids.extend([5] * 40)
        request.sampling_params.max_tokens = 6
        with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
            stub = vllm_engine_pb2_grpc.VllmEngineStub(channel)
            assert list(stub.Generate(request, wait_for_ready=True, timeout=120))
        timeline = server.ended("by-grpc")
    assert (timeline["outcome"], timeline["input_tokens"], timeline["output_tokens"]) == (
        "completed",
        40,
        6,
    )


def test_a_headless_engine_has_its_own_node_and_still_reports_to_its_api_server(tmp_path):
    shared = ["--data-parallel-size", 2, "--data-parallel-size-local", 1]
    shared += ["--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", free_port()]
    command = [BIN / "inferpulse", "serve", MODEL, *SCRIPTED, *shared, "--api-server-count", 1]
    headless = [*PLAIN, *shared, "--headless", "--data-parallel-start-rank", 1]
    (other := tmp_path / "other").mkdir()
    with (
        VllmServer(command, tmp_path, preloaded=True, admin_port=free_port()) as head,
        VllmAloneServer(headless, other, preloaded=True) as engine,
    ):
        head.wait_until_ready()
        engine.wait_until_watched()
        for rank in "01":
            headers = {"x-data-parallel-rank": rank, "x-request-id": f"rank-{rank}"}
            head.post("/v1/completions", headers, model=MODEL, prompt="Hi", max_tokens=4)
        for node in (head, engine):
            timeline = node.ended("rank-1")
            assert (timeline["output_tokens"], timeline["gpu_seconds"] > 0) == (4, True)
        assert engine.state()["totals"]["received"] == 1
        assert "admin_port is not used" in head.state()["node"]["warnings"]["admin_port"]


@pytest.mark.parametrize("own_process", ["1", "0"], ids=["its own process", "in the program's"])
def test_an_offline_program_leaves_its_history_even_if_the_port_is_taken(tmp_path, own_process):
    command, env = (
        [sys.executable, "-m", "tests.vllm.offline"],
        {"VLLM_ENABLE_V1_MULTIPROCESSING": own_process},
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1] if own_process == "0" else None
        with VllmAloneServer(
            command, tmp_path, env=env, preloaded=True, admin_port=port
        ) as program:
            assert program.process.wait(240) == 0, program.log
    counts = sorted((one["input_tokens"], one["output_tokens"]) for one in saved(program))
    assert (counts, program.incidents()) == ([(1, 10), (3, 10)], [])
    assert ("admin_port is not served" in program.log) == (port is not None)
    assert "Traceback" not in program.log
