import json

import pytest

from tests.proxy.sending import open_stream
from tests.proxy.stand_in import as_chunk, read_head
from tests.support.client import ending
from tests.support.frames import DONE, STOP
from tests.support.waiting import wait_until

READY = (200, "accepting", [])
UNREADY = (503, "unavailable", ["check_failed"])


def becomes(node, health):
    return wait_until(lambda: node.health() == health, what=health)


def test_the_upstreams_health_decides_readiness_but_not_liveness(start_proxy, upstream):
    upstream.routes["/health"] = (503, b"loading")
    proxy = start_proxy()
    assert becomes(proxy, UNREADY)
    assert proxy.health("/health/live")[0] == 200
    upstream.routes["/health"] = (200, b"")
    assert becomes(proxy, READY)


@pytest.mark.parametrize("status", [200, 404], ids=["with /health", "without"])
def test_the_node_is_ready_only_while_the_upstream_is_up(start_proxy, upstream, status):
    upstream.routes["/health"] = (status, b"")
    proxy = start_proxy()
    assert becomes(proxy, READY)
    upstream.go_down()
    assert becomes(proxy, UNREADY)
    upstream.come_up()
    assert becomes(proxy, READY)


def test_metrics_hold_the_upstreams_series_and_outlive_it(proxy, upstream):
    upstream.routes["/metrics"] = (200, b"# TYPE tgi_queue_size gauge\ntgi_queue_size 4\n")
    assert proxy.metric("tgi_queue_size") == 4
    assert proxy.metric("inferpulse_requests_in_flight") == 0
    upstream.routes["/metrics"] = (401, b"a key is needed")
    assert proxy.http.get("/metrics").status_code == 401
    upstream.go_down()
    assert proxy.metric("tgi_queue_size") is None
    assert proxy.metric("inferpulse_requests_in_flight") == 0


def test_requests_past_the_limit_wait_or_are_refused_short_of_the_upstream(start_proxy, upstream):
    proxy = start_proxy(max_concurrent=1, max_queue=1)
    _, _, first = open_stream(proxy, upstream)
    proxy.send_raw("second", prompt="kept while queued")
    proxy.reached("second", "request_queued")
    assert proxy.post().status_code == 429
    assert upstream.waiting.empty()
    first.send(as_chunk(STOP + DONE) + as_chunk(""))
    assert json.loads(upstream.take_whole().body) == {"prompt": "kept while queued"}


def test_a_deadline_before_the_headers_gives_504_and_hangs_up(start_proxy, upstream, clock):
    proxy = start_proxy(clock=clock, first_token_timeout=10)
    connection = proxy.send_raw("late", stream=True)
    call = upstream.take_whole()
    clock.advance(10)
    assert read_head(connection).status == 504
    assert call.hung_up()
    assert ending(proxy.ended("late")) == ("timed_out", "first_token_timeout")


def test_a_deadline_in_a_stream_gives_an_error_frame_and_hangs_up(start_proxy, upstream, clock):
    proxy = start_proxy(clock=clock, request_timeout=10)
    _, response, call = open_stream(proxy, upstream)
    clock.advance(10)
    assert json.loads(response.read().removeprefix(b"data: "))["error"]["code"] == "request_timeout"
    assert call.hung_up()
