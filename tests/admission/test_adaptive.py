"""Adaptive admission through HTTP, before an engine that only reports its load."""

import socket

import pytest

from inferpulse.server.admission.adaptive import policy
from tests.support.client import ending
from tests.support.waiting import free_port, wait_until


@pytest.fixture
def full_node(serve, clock):
    """Both of its engine's slots are taken until the gate `go` opens."""

    def describe(pulse):
        pulse.engine.describe(batch_slots=2)
        pulse.engine.step(running=0, waiting=0)

    def start(**settings):
        node = serve(clock=clock, admission="adaptive", prepare=describe, **settings)
        for name in ("one", "two"):
            node.send_raw(name, before=[{"gate": "go"}])
            node.reached(name, "request_admitted")
        return node

    return start


def agent_says(port):
    try:
        with socket.create_connection(("127.0.0.1", port), 30) as connection:
            return connection.recv(100)
    except ConnectionRefusedError:
        return None


def test_it_counts_what_the_engine_has_not_yet_reported_and_tells_balancers(full_node):
    node = full_node(agent_port=(port := free_port()))
    node.send_raw("third")
    node.reached("third", "request_queued")
    capacity = node.state()["capacity"]
    assert (capacity["headroom"], capacity["free_requests"], capacity["queued"]) == (0, 0, 1)
    assert wait_until(lambda: agent_says(port)) == b"up ready 1%\n"
    node.open_gate("go")
    assert ending(node.ended("third")) == ("completed", "stop")
    wait_until(lambda: agent_says(port) == b"up ready 100%\n")


def test_a_max_queue_that_is_given_holds_even_if_it_is_the_default(full_node, monkeypatch):
    monkeypatch.setenv("INFERPULSE_MAX_QUEUE", "0")
    node = full_node()
    assert node.post().status_code == 429
    node.open_gate("go")


def test_an_error_in_the_policy_fails_open(full_node, monkeypatch, clock):
    node = full_node(expect_errors=True)
    monkeypatch.setattr(policy, "engine_is_full", lambda *_: 1 / 0)
    assert [node.post().status_code for _ in range(2)] == [200, 200]
    clock.advance(1)
    state = node.state()
    assert (state["admission"]["signal"], state["events"]["internal_errors"]) == (
        "lost",
        {"admission": 1},
    )
    assert "admission_signal" in state["node"]["warnings"]
    node.open_gate("go")
