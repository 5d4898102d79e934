"""Admission on a decode node, whose prompts another node computes and keeps."""

import json

import pytest

from tests.support.engine_server import MODEL
from tests.support.interference import Call, close_all
from tests.support.servers import BIN
from tests.support.vllm_server import SCRIPTED, VllmServer, with_connector
from tests.support.waiting import wait_until

KEY = {"authorization": "Bearer engine-key"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    command = [
        BIN / "inferpulse",
        "serve",
        MODEL,
        *SCRIPTED,
        *with_connector("fail", "kv_consumer"),
    ]
    command += ["--num-gpu-blocks-override", 300, "--api-key", "engine-key"]
    settings = {"admission": "adaptive", "max_queue": 8, "preloaded": True}
    with VllmServer(command, tmp_path_factory.mktemp("decode"), **settings) as server:
        yield server.start()


def released(server):
    file = server.worker.folder / "released"
    return (
        [json.loads(line)["name"] for line in file.read_text().splitlines()]
        if file.exists()
        else []
    )


def decode_leg(server, name, headers):
    params = {"do_remote_prefill": True, "name": name}
    body = {"model": MODEL, "prompt": "Hi", "max_tokens": 1, "kv_transfer_params": params}
    return server.post("/v1/completions", headers, **body).status_code


def test_imported_prompts_need_room_and_a_refusal_frees_the_prefill_nodes_blocks(server):
    assert decode_leg(server, "served", KEY) == 200
    with server.worker.told("step_ms", 500):
        for _ in range(16):
            Call(server, "a", 900, 100, headers=KEY, kv_transfer_params={"load": 896})
        # Five fit, and one more may wait in the engine.
        wait_until(lambda: server.state()["engine"]["running"] == 5)
        wait_until(lambda: server.metric("inferpulse_requests_received_total") == 17)
        for _ in range(2):
            Call(server, "a", 900, 100, headers=KEY, kv_transfer_params={"load": 896})
        wait_until(lambda: server.state()["capacity"]["queued"] == 8)
        assert server.state()["engine"]["waiting"] <= 1
        assert decode_leg(server, "no key", {}) == decode_leg(server, "queue full", KEY) == 429
    close_all()
    wait_until(server.is_idle)
    with server.draining():
        assert decode_leg(server, "draining", KEY) == 503
    wait_until(lambda: released(server) == ["queue full", "draining"])
    server.assert_clean()
