"""`inferpulse serve` before vLLM's Rust front end. `tests/contract` has what all engines share."""

import concurrent.futures
import json
import os
import signal
import socket
import ssl
import stat
from pathlib import Path

import grpc
import httpx
import openai
import pytest
import trustme

from inferpulse.engines.detached.events import remove_tag, tag_for
from inferpulse_app.engines.vllm.rust import add_tag
from tests.cli.running import run_in_process
from tests.support.client import TOKEN, ending, events_of
from tests.support.engine_server import HELLO, MODEL
from tests.support.servers import BIN
from tests.support.vllm_server import SCRIPTED, STOCK_COMMAND, VllmServer
from tests.support.waiting import free_port, wait_until

SERVE = [BIN / "inferpulse", "serve", MODEL, *SCRIPTED]
RUST = {"VLLM_USE_RUST_FRONTEND": "1"}
KEY = {"authorization": "Bearer serving-key"}
GRPC_PORT = free_port()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Nothing asks for Rust by name. The last test that uses it kills it."""
    command = [*SERVE, "--api-key", "serving-key", "--grpc-port", GRPC_PORT, "--root-path", "/llm"]
    command += ["--enable-scale-out", "--data-parallel-size", 2]
    command += ["--distributed-executor-backend", "uni"]
    env, folder = {"VLLM_USE_RUST_FRONTEND": "auto"}, tmp_path_factory.mktemp("rust")
    with VllmServer(command, folder, env=env, preloaded=True, tenant_from="header:x-team") as node:
        node.http.headers.update(KEY)
        yield node.start()


def sessions_in_engine(server):
    return (server.worker.folder / "sessions").read_text().splitlines()


def grpc_request(request_id, text, max_tokens):
    """A `vllm.GenerateRequest`: its fields 1 and 3, and `max_new_tokens` in field 8."""
    fields = {1: request_id.encode(), 3: text.encode(), 8: bytes([8, max_tokens])}
    return b"".join(bytes([n << 3 | 2, len(value)]) + value for n, value in fields.items())


def test_the_node_has_both_engine_cores(server):
    engine = server.state()["engine"]
    assert (engine["hooks"], engine["version"]) == (
        "scheduler",
        server.http.get("/version").json()["version"],
    )
    assert len(server.events.of("kv_cache_initialization_completed")) == 2
    assert engine["front_end"] == "rust"
    assert "Rust front end, scheduler hooks" in run_in_process("top", "--url", server.url).out
    assert server.health("/llm/health") == (200, "accepting", [])


@pytest.mark.parametrize("session", [None, "in the header", "in the body"])
def test_callers_who_use_one_id_at_once_each_get_their_own_sequences(server, session):
    def ask(size):
        headers = {"x-request-id": "same", "x-team": f"team{size}"}
        body = {"prompt": [[7] * size, [8] * (size + 1)], "n": 2, "max_tokens": size}
        if session == "in the header":
            headers["x-session-id"] = "shared"
        elif session == "in the body":
            body["session_id"] = "shared"
        return server.post("/v1/completions", headers, model=MODEL, **body)

    sizes = range(3, 15)
    with concurrent.futures.ThreadPoolExecutor(len(sizes)) as pool:
        with server.worker.frozen():
            responses = pool.map(ask, sizes)
            wait_until(lambda: server.state()["in_flight"] == len(sizes))
        for size, response in zip(sizes, responses, strict=True):
            timeline = server.ended(response)
            assert (response.json()["id"], timeline["tenant"]) == ("cmpl-same", f"team{size}")
            started = [
                one["data"]["prompt_tokens"] for one in events_of(timeline, "prefill_started")
            ]
            assert sorted(started) == [size, size, size + 1, size + 1]
            assert (timeline["input_tokens"], timeline["output_tokens"]) == (2 * size + 1, 4 * size)
    server.assert_clean()


@pytest.mark.parametrize(
    ("path", "body", "response_id"),
    [
        ("/llm/v1/chat/completions", {"messages": HELLO, "max_tokens": 3}, "chatcmpl-own"),
        ("/v1/responses", {"input": HELLO, "max_output_tokens": 3}, "resp_own"),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 3}, "msg_own"),
        ("/inference/v1/generate", {"token_ids": [5], "sampling_params": {"max_tokens": 3}}, None),
    ],
)
def test_each_route_is_joined_once_and_keeps_vllms_id(server, path, body, response_id):
    before = server.state()["totals"]["received"]
    response = server.post(path, {"x-request-id": "own"}, model=MODEL, **body)
    assert response.raise_for_status().json().get("id") == response_id
    timeline = server.ended(response)
    assert (timeline["output_tokens"], timeline["gpu_seconds"] > 0) == (3, True)
    assert server.state()["totals"]["received"] == before + 1


@pytest.mark.parametrize(
    ("header", "fields", "seen"),
    [
        (None, "", None),
        ("a.b c", "", "a.b c"),
        ("loses", '"session_id": "é wins",', "é wins"),
        ("loses", '"\\u0073ession_id": "escaped",', "escaped"),
        ("stays", '"session_id": "",', "stays"),
        (None, '"vllm_xargs": {"session_id": "extra"},', "extra"),
        ("large", f'"session_id": "large too", "user": "{"x" * 3_000_000}",', "large too"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_scheduler_sees_the_session_that_it_would_without_us(server, header, fields, seen):
    content = f'{{{fields} "model": "{MODEL}", "prompt": "Hi", "max_tokens": 2}}'
    headers = {"content-type": "application/json", **({"x-session-id": header} if header else {})}
    response = server.http.post("/v1/completions", content=content, headers=headers)
    assert server.ended(response.raise_for_status())["gpu_seconds"] > 0
    assert json.loads(sessions_in_engine(server)[-1]) == seen


@pytest.mark.parametrize("body", [b"", b"[1]", b'{"session_id": 7}', b'{"session_id": "\xff"'])
def test_a_body_that_the_front_end_will_refuse_is_not_changed(body):
    headers, edit = add_tag(tag_for("run", "id"), [])
    assert edit(body) == body
    assert remove_tag("run", headers[0][1].decode()) == ("id", None)


def test_one_choice_can_meet_a_stop_string_while_the_other_goes_on(server):
    body = {"prompt": [[5], [5] * 8], "stop": ["seven"], "max_tokens": 8}
    response = server.post("/v1/completions", model=MODEL, **body)
    assert sorted(one["finish_reason"] for one in response.json()["choices"]) == ["length", "stop"]
    timeline = server.ended(response)
    assert timeline["outcome"] == "completed"
    assert len(events_of(timeline, "generation_completed")) == 2
    assert timeline["output_tokens"] == response.json()["usage"]["completion_tokens"]


def test_the_api_key_is_still_needed_and_only_we_can_reach_the_front_end(server):
    refused = server.post(
        request_headers={"authorization": "Bearer no"}, model=MODEL, messages=HELLO
    )
    assert ending(server.ended(refused)) == ("rejected", "unauthorized")
    (front_end,) = server.processes("vllm-rs")
    listening = front_end.net_connections("tcp")
    assert [one.laddr.port for one in listening if one.status == "LISTEN"] == [GRPC_PORT]
    (path,) = {one.laddr for one in front_end.net_connections("unix") if "front.sock" in one.laddr}
    assert stat.S_IMODE(Path(path).parent.stat().st_mode) == 0o700


def test_a_grpc_request_is_what_the_engine_saw_and_a_drain_waits_for_it(server):
    with grpc.insecure_channel(f"127.0.0.1:{GRPC_PORT}") as channel:
        generate = channel.unary_unary("/vllm.Inference/Generate")
        with server.worker.frozen(after_steps=2):
            answer = generate.future(grpc_request("by-grpc", "Hi", 9), metadata=[*KEY.items()])
            server.reached("by-grpc", "request_queued")
            with server.draining() as drained:
                assert not drained.done()
                server.worker.thaw()
                drained.result(60)
        answer.result(60)
    timeline = server.ended("by-grpc")
    assert (*ending(timeline), timeline["output_tokens"]) == ("completed", "length", 9)
    assert timeline["tenant"] is timeline["path"] is None


def test_the_front_ends_death_is_an_incident_and_leaves_nothing_running(server):
    stream = server.chat(stream=True, max_tokens=900)
    server.reached(stream.response, "first_token_produced")
    started = server.processes()
    with server.worker.frozen():
        server.processes("vllm-rs")[0].kill()
        with pytest.raises(openai.APIError):
            list(stream)
        assert server.process.wait(60) == 1
        server.wait_until_gone(started)
    assert server.incident()["summary"] == "The engine's front end died; 1 request was in flight."


def test_tls_on_a_unix_socket_and_a_sigterm_to_the_whole_group(tmp_path):
    authority, path = trustme.CA(), str(tmp_path / "vllm.sock")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    def write_certificate(name, file="server.pem"):
        authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(tmp_path / file)

    def get(route, name="first.example", context=None, **options):
        transport = httpx.HTTPTransport(uds=path, verify=context or known)
        with httpx.Client(transport=transport, base_url=f"https://{name}") as client:
            return client.get(route, **options)

    def answers(name):
        assert server.process.poll() is None, server.log[-6000:]
        try:
            return get("/health", name).status_code == 200
        except httpx.TransportError:
            return False

    write_certificate("first.example")
    write_certificate("client.example", "client.pem")
    known, stranger = (ssl.create_default_context(cafile=tmp_path / "ca.pem") for _ in range(2))
    known.load_cert_chain(tmp_path / "client.pem")
    flags = ["--uds", path, "--ssl-certfile", "server.pem", "--ssl-ca-certs", "ca.pem"]
    flags += ["--ssl-cert-reqs", 2, "--enable-ssl-refresh"]
    with VllmServer([*SERVE, *flags], tmp_path, env=RUST, preloaded=True) as server:
        wait_until(lambda: answers("first.example"), 240)
        assert get("/v1/models").json()["data"][0]["id"] == MODEL
        with pytest.raises(httpx.TransportError):
            get("/v1/models", context=stranger)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", server.port))
        write_certificate("second.example")
        wait_until(lambda: answers("second.example"))

        transport = httpx.HTTPTransport(uds=path, verify=known)
        body = {"model": MODEL, "prompt": "Hi", "max_tokens": 50, "stream": True}
        with httpx.Client(transport=transport, base_url="https://second.example") as client:
            server.worker.freeze(after_steps=5)
            with client.stream("POST", "/v1/completions", json=body) as stream:
                lines, started = stream.iter_lines(), server.processes()
                next(lines)
                os.killpg(server.process.pid, signal.SIGTERM)
                admin = {"authorization": f"Bearer {TOKEN}"}
                wait_until(
                    lambda: (
                        client.get("/pulse/state", headers=admin).json()["node"]["status"]
                        != "accepting"
                    )
                )
                server.worker.thaw()
                assert [line for line in lines if line][-1] == "data: [DONE]"
        assert server.process.wait(60) == 0
        assert not server.incidents()
        server.wait_until_gone(started)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ssl-certfile", "none.pem"], "The TLS files cannot be used"),
        (["--ssl-keyfile", "key.pem"], "need --ssl-certfile"),
        (["--ssl-certfile", "a", "--ssl-cert-reqs", 2, "--grpc-port", 1], "a client's certificate"),
    ],
)
def test_tls_that_cannot_work_is_refused_before_the_model_is_loaded(tmp_path, flags, message):
    with VllmServer([*SERVE, *flags], tmp_path, env=RUST, preloaded=True) as server:
        assert server.process.wait(120) == 1
        assert message in server.log
        assert server.incident()["cause"] == "startup_failed"


def test_being_installed_does_not_make_auto_choose_python(tmp_path):
    env = {"VLLM_USE_RUST_FRONTEND": "auto"}
    with VllmServer([*STOCK_COMMAND, *SCRIPTED], tmp_path, env=env, preloaded=True) as server:
        wait_until(lambda: "Frontend selection" in server.log, 120)
        assert "frontend=rust mode=auto" in server.log
