"""What the proxy leaves behind at its upstream, and what it takes from one."""

import psutil

from tests.support.waiting import wait_until


def test_in_front_of_another_inferpulse_the_counts_are_the_proxys_own(serve, start_proxy):
    node = serve()
    node.pulse.engine.step(kv_usage=0)
    for _ in range(3):
        node.ended(node.post())
    proxy = start_proxy(node.url)
    proxy.ended(proxy.post())
    proxy.admin.post("/pulse/drain")
    proxy.ended(proxy.post())
    assert proxy.metric("inferpulse_requests_total", outcome="completed") == 1
    assert proxy.metric("inferpulse_requests_total", reason="draining") == 1
    assert proxy.metric("gen_ai_server_request_duration_seconds_count") == 1
    assert proxy.metric("inferpulse_node_status", status="draining") == 1
    assert proxy.metric("inferpulse_kv_cache_usage_ratio") == 0  # which only the upstream knows


def test_a_cut_off_closes_the_connection_to_an_upstream_that_does_not_read(start_proxy, upstream):
    proxy = start_proxy(request_timeout=1)
    assert proxy.post(image="A" * 30_000_000).status_code == 504
    port = upstream.take().connection.getpeername()[1]

    def is_open():
        return any(found.laddr.port == port for found in psutil.Process().net_connections("tcp"))

    wait_until(lambda: not is_open())
