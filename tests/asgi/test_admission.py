import concurrent.futures
import json

import httpx
import pytest

from tests.support.client import CHAT, data_of, ending
from tests.support.frames import ANSWER, TOKEN
from tests.support.waiting import wait_until

HOLD = {"gate": "never"}


def queue_up(node, name, **body):
    connection = node.send_raw(name, **body)
    node.reached(name, "request_queued")
    return connection


def test_with_a_limit_of_four_sixteen_of_twenty_get_a_real_429(serve):
    node = serve(max_concurrent=4)
    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        responses = list(
            pool.map(lambda _: node.stream(script=[{"gate": "go"}, *ANSWER]), range(20))
        )
    assert sorted(response.status_code for response in responses) == [200] * 4 + [429] * 16
    assert node.health() == (200, "accepting", [])
    assert node.metric("inferpulse_capacity_free", resource="requests") == 0
    assert node.metric("inferpulse_capacity_headroom_ratio") == 0
    node.events.wait_for("request_capacity_changed", free=0, limit=4)
    node.events.wait_for("resource_pressure_changed", level="saturated", resource="requests")
    node.open_gate("go")
    assert (
        sorted(node.ended(r)["outcome"] for r in responses) == ["completed"] * 4 + ["rejected"] * 16
    )
    wait_until(lambda: node.state()["capacity"]["free_requests"] == 4)


def test_the_queue_is_first_in_first_out_and_bounded_and_a_leaver_frees_its_place(serve, clock):
    node = serve(clock=clock, max_concurrent=1, max_queue=2)
    node.stream(script=[{"gate": "go"}, *ANSWER])
    leaver = queue_up(node, "leaver")
    queue_up(node, "second")
    assert node.post().status_code == 429
    leaver.close()
    assert node.ended("leaver")["outcome"] == "cancelled"
    queue_up(node, "third")
    clock.advance(2)
    node.open_gate("go")
    second, third = node.ended("second"), node.ended("third")
    assert [e.request_id for e in node.events.of("request_admitted")][1:] == [
        second["id"],
        third["id"],
    ]
    assert data_of(third, "request_admitted")["waited_s"] == 2
    assert "waited 2.0 s for admission behind 2 requests" in third["explanation"]


def test_retry_after_follows_the_observed_service_rate(serve, clock):
    node = serve(clock=clock, max_concurrent=1, max_queue=1)
    response = node.stream(script=[{"gate": "go"}, *ANSWER])
    clock.advance(7)
    node.open_gate("go")
    response.read()
    node.stream(script=[HOLD])
    queue_up(node, "waiting")
    assert node.post().headers["retry-after"] == "14"


def test_a_slow_upload_holds_no_slot_and_is_given_thirty_seconds(serve, clock):
    node = serve(clock=clock, max_concurrent=1)
    slow = node.connect()
    slow.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{{".encode())
    node.events.wait_for("request_received")
    assert node.post().status_code == 200
    clock.advance(30)
    assert slow.recv(4096).startswith(b"HTTP/1.1 408")
    assert node.events.of("request_timed_out", reason="upload_timeout")


def test_a_full_kv_cache_holds_new_requests_back_until_it_has_room(serve, clock):
    node = serve(clock=clock, max_kv_usage="90%", max_queue=1)
    node.reached(node.stream(script=[{"hook": "tokens"}, HOLD]), "first_token_produced")
    node.pulse.engine.step(running=1, kv_usage=0.95)
    queue_up(node, "waiting")
    assert ending(node.ended(node.post())) == ("rejected", "kv_pressure")
    node.pulse.engine.step(running=1, kv_usage=0.5)
    clock.advance(1)
    assert node.ended("waiting")["outcome"] == "completed"


@pytest.mark.parametrize(
    ("path", "shape"),
    [
        (CHAT, lambda body: body["error"]["type"] == "rate_limit_error"),
        (
            "/v1/messages",
            lambda body: (body["type"], body["error"]["type"]) == ("error", "rate_limit_error"),
        ),
        ("/api/chat", lambda body: "capacity" in body["error"]),
        ("/completion", lambda body: body["error"]["code"] == 429),
        ("/generate_stream", lambda body: body["error_type"] == "overloaded"),
    ],
)
def test_a_refusal_is_in_the_routes_dialect_and_a_browser_can_read_it(serve, path, shape):
    node = serve(max_concurrent=1)
    node.stream(script=[HOLD])
    response = node.post(path, request_headers={"origin": "https://app.example"})
    assert shape(response.json())
    assert response.headers["access-control-allow-origin"] == "https://app.example"
    assert "retry-after" in response.headers["access-control-expose-headers"]


def test_by_default_nothing_is_refused_or_timed_out(serve, clock):
    node = serve(clock=clock)
    responses = [node.stream(script=[TOKEN, {"gate": "go"}, *ANSWER]) for _ in range(40)]
    clock.advance(86_400)
    node.open_gate("go")
    assert {node.ended(response)["outcome"] for response in responses} == {"completed"}


def test_one_capacity_figure_is_in_state_metrics_and_the_load_header(serve):
    node = serve(max_concurrent=10)
    node.pulse.engine.describe(batch_slots=8, kv_capacity_tokens=1000, context_tokens=100)
    node.reached(node.stream(script=[{"hook": "tokens"}, HOLD]), "first_token_produced")
    node.pulse.engine.step(running=2, waiting=3, kv_usage=0.75)
    capacity = node.state()["capacity"]
    free = [
        capacity[f"free_{name}"] for name in ("requests", "batch_slots", "kv_tokens", "sessions")
    ]
    assert (capacity["headroom"], capacity["limited_by"], free) == (
        0.25,
        "kv_cache",
        [9, 6, 250, 2],
    )
    assert node.metric("inferpulse_capacity_headroom_ratio") == 0.25

    def load(wanted, **body):
        response = node.post(request_headers={"endpoint-load-metrics-format": wanted}, **body)
        return response.headers.get_list("endpoint-load-metrics")

    report = json.loads(load("json")[0].removeprefix("JSON "))
    assert (report["application_utilization"], report["named_metrics"]["headroom"]) == (0.75, 0.25)
    assert load("TEXT")[0].startswith("TEXT application_utilization=0.75, rps_fractional=")
    assert load("text", headers={"endpoint-load-metrics": "TEXT eps=1"}) == ["TEXT eps=1"]
    assert load("") == []


def test_the_load_header_can_be_sent_unasked(serve):
    response = httpx.post(serve(load_header=True).url + CHAT, json={}, trust_env=False)
    assert response.headers["endpoint-load-metrics"].endswith("named_metrics.headroom=1.0")
