"""Adaptive admission on every engine. The tests share a server, and the last interrupts it."""

import json
import os
import signal

import pytest

from tests.contract.engines import SLOTS
from tests.support.client import ending, lost
from tests.support.engine_server import MODEL
from tests.support.interference import Call
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("_idle_and_clean_afterwards")
TEAMS = {
    "chat": {"priority": "high"},
    "hurried": {"priority": "low", "first_token_target": 0.5},
    "batch": {"priority": "low"},
}


@pytest.fixture(scope="module")
def server(engine, tmp_path_factory):
    settings = {"admission": "adaptive", "tenant_from": "header:x-team", "queue_timeout": "none"}
    settings["drain_timeout"] = 1
    folder = tmp_path_factory.mktemp(engine.name)
    with engine.launch(folder, kv_tokens=65_536, tenants=json.dumps(TEAMS), **settings) as server:
        yield server.start()


def flood(server, count, prompt=20, output=8_000):
    calls = [Call(server, "batch", prompt, output) for _ in range(count)]

    def is_settled():
        state = server.state()
        running, queued = state["engine"]["running"], state["capacity"]["queued"]
        return running and running + queued == count and state

    return calls, wait_until(is_settled)


def leave(calls):
    for call in calls:
        call.leave()


def test_the_backlog_waits_here_and_a_better_priority_finds_a_slot_kept(server):
    Call(server, "chat", output=50).ended()
    batch, state = flood(server, 20)
    assert 0 < state["engine"]["running"] < SLOTS
    assert state["engine"]["waiting"] == 0
    assert (state["admission"]["signal"], state["capacity"]["max_concurrent"]) == (
        "scheduler",
        None,
    )
    assert state["admission"]["reserved_slots"] >= 1
    chat = Call(server, "chat", output=5).ended()
    assert ending(chat) == ("completed", "length")
    assert lost(chat, "admission") == lost(chat, "batch_full") == 0
    assert chat["predicted_ttft_s"] > 0
    assert server.metric("inferpulse_ttft_prediction_error_ratio") is not None
    leave(batch)


def test_balancers_see_a_full_node_and_who_cannot_make_it_is_told_why(server):
    batch, _ = flood(server, 20)
    body = {"model": MODEL, "prompt": "Hi", "max_tokens": 5}
    asking = {"x-team": "chat", "endpoint-load-metrics-format": "json"}
    load = server.post("/v1/completions", asking, **body).headers["endpoint-load-metrics"]
    assert json.loads(load.removeprefix("JSON "))["named_metrics"]["num_requests_waiting"] >= 14
    assert server.metric("inferpulse_requests_waiting") >= 14
    capacity = server.state()["capacity"]
    assert (capacity["headroom"], capacity["free_requests"]) == (0, 0)
    # As their time runs out, the first take what is kept for chat.
    hurried = [Call(server, "hurried") for _ in range(SLOTS)]
    timeline = wait_until(
        lambda: next((c.timeline for c in hurried if c.timeline["outcome"]), None)
    )
    assert (timeline["status_code"], timeline["met_targets"]) == (429, False)
    refusal = timeline["refusal"]
    assert (refusal["rule"], refusal["limit"]) == ("first_token_target", 0.5)
    assert refusal["held_by"]["rule"] in ("slots", "kept_slots")
    leave(batch + hurried)
    assert server.post("/v1/completions", {"x-team": "hurried"}, **body).status_code == 200


def test_cached_turns_and_questions_on_one_document_start_together(server):
    def ask(number, output):
        return Call(server, "batch", [7] * 30_000 + [number] * 20, output)

    ask(1, 1).ended()
    calls = [ask(number, 2000) for number in range(2, 6)]
    for call in calls:
        call.wait_for_tokens(1)
    found = [call.leave() for call in calls]
    assert all(one["cached_tokens"] >= 29_984 for one in found)
    # The cache has room for two such prompts, and yet none had to end before another began.
    assert {one["outcome"] for one in found} == {"cancelled"}


def test_the_cache_is_not_overfilled_by_requests_that_it_has_not_seen_yet(server):
    Call(server, "batch", 20_000, 1).ended()
    batch, state = flood(server, 6, prompt=20_000, output=5_000)
    assert (state["engine"]["waiting"], state["cache"]["preemptions"]) == (0, 0)
    assert state["engine"]["running"] <= 3
    leave(batch)


def test_a_clients_own_priority_is_read_as_the_engine_reads_it(engine, server):
    lowered = Call(server, "chat", output=1, priority=-4 * engine.urgent)
    raised = Call(server, "batch", output=1, priority=4 * engine.urgent)
    assert lowered.ended()["priority"] == raised.ended()["priority"] == "low"
    if engine.priority_header is not None:
        headers = {engine.priority_header: str(-4 * engine.urgent)}
        by_header = Call(server, "chat", output=1, headers=headers, priority=0)
        assert by_header.ended()["priority"] == "low"


def test_a_silent_engine_opens_the_gate_until_it_speaks_again(server):
    batch, _ = flood(server, 10)
    with server.worker.frozen():
        wait_until(lambda: "admission_signal" in server.state()["node"]["warnings"])
        wait_until(lambda: server.state()["capacity"]["queued"] == 0)
    wait_until(lambda: "admission_signal" not in server.state()["node"]["warnings"])
    leave(batch)


@pytest.mark.without_hooks
def test_ctrl_c_is_no_incident_even_in_mid_stream(server):
    Call(server, "chat").wait_for_tokens(5)
    started = server.processes()
    os.killpg(server.process.pid, signal.SIGINT)
    assert server.process.wait(90) == 0
    assert not server.events.of("fatal_native_failure")
    assert not server.incidents()
    server.wait_until_gone(started)
