"""A decode node, with SGLang's own stand-in for the prefill node at the other end."""

import contextlib
import itertools

import pytest

from tests.support.client import lost
from tests.support.engine_server import Controls
from tests.support.sglang_server import SCRIPTED, SCRIPTED_ENV, SglangServer, serve_command
from tests.support.waiting import wait_until

SLOTS = 2
_rooms = itertools.count(2)
DECODE = ("--disaggregation-mode", "decode", "--disaggregation-transfer-backend", "fake")
DECODE += ("--disaggregation-decode-retraction-backup", "cpu_tensor")
ASK = {"text": "Hi", "sampling_params": {"max_new_tokens": 3}}
# This host is SGLang's marker for its stand-in, which opens no connection.
ASK |= {"bootstrap_host": "2.2.2.2", "bootstrap_room": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decode")
    Controls(folder / "worker").write("peer_fails", 1)
    command = serve_command(*SCRIPTED, *DECODE, "--max-running-requests", SLOTS)
    command += ["--max-total-tokens", 8000]
    # No test here could run two requests at once, if these limits held.
    settings = {"stall_timeout": 1, "admission": "adaptive", "max_concurrent": 1}
    with SglangServer(command, folder, env=SCRIPTED_ENV, preloaded=True, **settings) as server:
        yield server


def test_a_node_whose_warm_up_failed_is_not_ready_until_it_has_generated(server):
    wait_until(lambda: "warmup failed" in server.log or server.process.poll(), 240)
    assert server.health("/health/ready") == (503, "unavailable", ["engine_faulted"])
    assert wait_until(server.incidents)[0]["cause"] == "startup_failed"
    (server.worker.folder / "peer_fails").unlink()
    assert server.http.get("/health_generate").status_code == 200
    server.start()


def test_limits_are_off_since_a_held_request_would_block_its_other_half(server):
    state = server.state()
    assert "Set the limits in the router" in state["node"]["warnings"]["admission_paired"]
    assert state["capacity"]["max_concurrent"] is None


def test_waiting_for_the_other_node_is_no_stall_while_the_scheduler_runs(server):
    with server.worker.told("peer_is_silent"):
        server.send_raw("held", "/generate", **ASK)
        wait_until(lambda: (server.timeline("held") or {}).get("duration_s", 0) > 4)
        assert server.health() == (200, "accepting", [])
        with server.worker.told("hang_scheduler"):
            wait_until(lambda: server.health() == (503, "unavailable", ["engine_stalled"]))
    assert server.ended("held")["outcome"] == "completed"
    wait_until(lambda: server.health()[0] == 200)
    server.assert_clean()


def generate(server, name, prompt, output=3000):
    body = {**ASK, "text": " one" * prompt, "bootstrap_room": next(_rooms), "stream": True}
    return server.send_raw(
        name, "/generate", **body | {"sampling_params": {"max_new_tokens": output}}
    )


@pytest.mark.parametrize(
    ("cause", "prompts"), [("kv_full", [4000]), ("batch_full", [10] * SLOTS), ("unexplained", [10])]
)
def test_a_wait_is_for_room_or_a_slot_or_else_for_the_other_node(server, cause, prompts):
    with contextlib.ExitStack() as stack:
        for number, prompt in enumerate(prompts):
            stack.enter_context(generate(server, f"{cause}-{number}", prompt))
            server.reached(f"{cause}-{number}", "first_token_produced")
        if cause == "unexplained":
            stack.enter_context(server.worker.told("peer_is_silent"))
        stack.enter_context(generate(server, cause, 4500, 1))
        server.reached(cause, "request_queued")
        wait_until(lambda: lost(server.timeline(cause), cause) > 0.5)
        others = {"kv_full", "batch_full"} - {cause}
        assert not any(lost(server.timeline(cause), other) for other in others)
    wait_until(lambda: server.state()["in_flight"] == server.state()["engine"]["running"] == 0)
    server.assert_clean()
