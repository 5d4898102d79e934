import concurrent.futures

import openai
import pytest
import trustme

from tests.support.frames import ANSWER, TOKEN
from tests.support.servers import GUNICORN, UVICORN, ProcessServer
from tests.support.waiting import wait_until

PAUSED = [TOKEN, {"gate": "go"}, *ANSWER]


def test_a_drain_serves_its_notice_then_refuses_never_cuts_and_can_be_resumed(serve, clock):
    node = serve(clock=clock, drain_notice=5)
    running = node.stream(script=PAUSED)
    assert node.admin.post("/pulse/drain").json()["in_flight"] == 1
    assert (node.health(), node.health("/health/live")[0]) == ((503, "draining", ["draining"]), 200)
    assert node.events.of("node_draining", in_flight=1, notice_s=5, deadline_s=None)
    assert node.post().status_code == 200
    clock.advance(5)
    refused = node.post()
    assert (refused.status_code, refused.headers["connection"]) == (503, "close")
    assert "retry-after" in refused.headers
    clock.advance(3600)
    node.open_gate("go")
    assert node.ended(running)["outcome"] == "completed"
    clock.advance(1)
    assert node.admin.delete("/pulse/drain").json()["status"] == "accepting"
    assert node.post().status_code == 200


@pytest.mark.parametrize(
    ("query", "end", "report"),
    [
        ("", lambda node, clock: node.open_gate("go"), ("draining", 0, 1, 0)),
        ("&timeout=2m", lambda node, clock: clock.advance(120), ("draining", 0, 0, 1)),
        ("", lambda node, clock: node.admin.delete("/pulse/drain"), ("accepting", 1, 0, 0)),
    ],
    ids=["idle", "cut", "resumed"],
)
def test_a_waiting_drain_answers_when_it_is_over(serve, clock, query, end, report):
    node = serve(clock=clock, stall_timeout="1h")
    node.stream(script=PAUSED)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(node.admin.post, f"/pulse/drain?wait=true{query}")
        wait_until(lambda: node.health()[1] == "draining")
        assert not waiting.done()
        end(node, clock)
        answer = waiting.result(20).json()
    assert tuple(answer[name] for name in ("status", "in_flight", "finished", "cut")) == report


def test_requests_that_were_already_queued_are_still_served(serve):
    node = serve(max_concurrent=1, max_queue=1)
    node.stream(script=PAUSED)
    node.send_raw("queued")
    node.reached("queued", "request_queued")
    node.admin.post("/pulse/drain")
    node.open_gate("go")
    assert node.ended("queued")["outcome"] == "completed"


def open_streams(node, count, script=PAUSED):
    ask = {"model": "m", "messages": [], "stream": True, "extra_body": {"script": script}}
    client = node.openai()
    return [client.chat.completions.create(**ask) for _ in range(count)]


@pytest.mark.parametrize("command", [UVICORN, GUNICORN], ids=["uvicorn", "gunicorn"])
def test_sigterm_lets_ten_streams_finish_and_refuses_new_ones(command, tmp_path):
    with ProcessServer(command, tmp_path) as node:
        events = node.wait_until_ready().follow_events()
        streams = open_streams(node, 10)
        node.terminate()
        wait_until(lambda: node.health()[1] == "draining")
        assert node.post().status_code == 503
        assert node.admin.delete("/pulse/drain").status_code == 409
        node.open_gate("go")
        assert [list(stream)[-1].usage.completion_tokens for stream in streams] == [3] * 10
        assert node.process.wait(20) in (0, -15)
        assert events.wait_for("node_stopped").data == {"finished": 10, "cut": 0}
        assert "Application shutdown complete" in node.log


@pytest.mark.parametrize(
    ("timeout", "signals"), [("200ms", 1), ("1h", 2)], ids=["deadline", "second signal"]
)
def test_streams_that_cannot_finish_get_an_error_that_the_client_raises(tmp_path, timeout, signals):
    with ProcessServer(UVICORN, tmp_path, drain_timeout=timeout) as node:
        events = node.wait_until_ready().follow_events()
        streams = open_streams(node, 10)
        for _ in range(signals):
            node.terminate()
            events.wait_for("node_draining")
        for stream in streams:
            with pytest.raises(openai.APIError, match="drained"):
                list(stream)
        node.process.wait(20)
        assert events.wait_for("node_stopped").data == {"finished": 0, "cut": 10}


def test_the_process_exits_even_if_its_event_loop_is_blocked(tmp_path):
    with ProcessServer(UVICORN, tmp_path, drain_timeout=0) as node:
        (stream,) = open_streams(node.wait_until_ready(), 1, [TOKEN, {"block": True}])
        next(stream)
        node.terminate()
        assert node.process.wait(30) == 1
        assert "still running" in node.log


def test_an_idle_tls_client_does_not_cost_the_app_its_shutdown(tmp_path):
    certificate = trustme.CA().issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    command = [*UVICORN, "--ssl-certfile", "server.pem"]
    with ProcessServer([*command, "--timeout-keep-alive", "60"], tmp_path, drain_timeout=0) as node:
        node.http.base_url = node.url.replace("http", "https")
        node.wait_until_ready().terminate()
        assert node.process.wait(30) in (0, -15)
        assert "Application shutdown complete" in node.log


def test_ctrl_c_is_not_held_up_by_an_open_event_stream(tmp_path):
    with ProcessServer(UVICORN, tmp_path) as node:
        node.wait_until_ready().follow_events()
        node.process.send_signal(2)
        node.process.wait(20)
        assert "Application shutdown complete" in node.log
