"""Large bodies that wait for a slot, and what changes while one is uploading."""

import json

import pytest

from tests.support.client import CHAT, ending
from tests.support.waiting import wait_until

IMAGE = "A" * 3_000_000


def occupy(node):
    node.send_raw("running", before=[{"gate": "go"}], json={})
    node.reached("running", "request_admitted")


def begin_upload(node, client_id, **body):
    """Sends all but the last byte, and returns the function that sends that."""
    content, connection = json.dumps(body).encode(), node.connect()
    head = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\nx-request-id: {client_id}\r\n"
    connection.sendall(f"{head}content-length: {len(content)}\r\n\r\n".encode() + content[:-1])
    node.reached(client_id, "request_received")
    return lambda: connection.sendall(content[-1:])


def test_a_queued_client_with_a_large_body_frees_its_place_when_it_leaves(serve):
    node = serve(max_concurrent=1, max_queue=1)
    occupy(node)
    leaver = node.send_raw("leaver", image=IMAGE)
    node.reached("leaver", "request_queued")
    leaver.close()
    assert ending(node.ended("leaver")) == ("cancelled", "client_disconnected")
    assert node.state()["capacity"]["queued"] == 0


def test_past_the_queues_budget_an_upload_is_refused_and_the_room_comes_back(serve):
    node = serve(max_concurrent=1, max_queue=8, max_queued_bytes="4MB")
    occupy(node)
    node.send_raw("fits", image=IMAGE, json={"whole": True})
    node.reached("fits", "request_queued")
    assert node.post(image=IMAGE).status_code == 429
    node.send_raw("small", json={})
    node.reached("small", "request_queued")
    node.open_gate("go")
    assert [node.ended(name)["status_code"] for name in ("fits", "small")] == [200, 200]

    node.send_raw("again", before=[{"gate": "never"}])
    node.reached("again", "request_admitted")
    node.send_raw("fits-again", image=IMAGE)
    assert node.reached("fits-again", "request_queued")["outcome"] is None


def test_an_engine_that_dies_during_an_upload_refuses_it(serve):
    node = serve(max_concurrent=1)
    finish = begin_upload(node, "late", json={})
    node.pulse.engine.died()
    finish()
    assert ending(node.ended("late")) == ("rejected", "unavailable")


@pytest.mark.parametrize("drains_first", [True, False])
def test_an_upload_is_served_if_the_node_resumed_or_it_came_before_the_drain(serve, drains_first):
    node = serve(max_concurrent=1)
    if drains_first:
        node.admin.post("/pulse/drain")
    finish = begin_upload(node, "slow", json={})
    node.admin.request("DELETE" if drains_first else "POST", "/pulse/drain")
    finish()
    assert node.ended("slow")["status_code"] == 200


def test_a_large_streaming_request_has_its_model_and_its_first_token_deadline(serve, clock):
    node = serve(clock=clock, first_token_timeout=5)
    node.send_raw("big", image=IMAGE, model="m", stream=True, before=[{"gate": "never"}])
    wait_until(lambda: node.app.state.waiting)
    clock.advance(6)
    timeline = node.ended("big")
    assert (ending(timeline), timeline["model"]) == (("timed_out", "first_token_timeout"), "m")


def stall(node, client_id, sent, length=None):
    connection = node.connect()
    head = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\nx-request-id: {client_id}\r\n"
    connection.sendall(f"{head}content-length: {length or 2 * sent}\r\n\r\n".encode() + b" " * sent)
    node.reached(client_id, "request_received")
    return connection


def test_a_stalled_upload_holds_no_slot_and_gets_408(serve, clock):
    node = serve(clock=clock, max_concurrent=1)
    connection = stall(node, "stalled", 2**20 + 2**16)
    assert node.post(image=IMAGE).status_code == 200
    wait_until(lambda: clock.advance(31) or node.timeline("stalled")["outcome"])
    assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_body_larger_than_the_budget_is_served_but_cannot_stall_in_its_slot(serve, clock):
    node = serve(clock=clock, max_concurrent=1, max_queued_bytes="1MB")
    assert node.post(image=IMAGE).status_code == 200
    stall(node, "stalled", 2_000_000)
    node.reached("stalled", "request_admitted")
    wait_until(lambda: clock.advance(31) or node.timeline("stalled")["outcome"])
    assert ending(node.ended("stalled")) == ("timed_out", "upload_timeout")
    wait_until(lambda: node.post().status_code == 200)


def test_stalled_uploads_stay_within_the_budget_and_give_way_to_one_that_advances(serve):
    node = serve(max_concurrent=4, max_queue=4, max_queued_bytes="4MB")
    for number in range(12):
        stall(node, f"stalled-{number}", 900_000, length=1_000_000)
    wait_until(lambda: node.state()["in_flight"] == 4)
    assert ending(node.ended("stalled-0")) == ("rejected", "overloaded")
    assert node.post(image=IMAGE).status_code == 200
    assert node.state()["capacity"]["free_requests"] >= 3
