import asyncio
import contextlib

from fastapi import FastAPI, Response

from inferpulse_app.client import draining
from tests.cli.running import Running, hold_request, nothing_listening, run_in_process
from tests.support.servers import ThreadServer
from tests.support.waiting import wait_until


def test_drain_and_resume(serve):
    server = serve()
    hold_request(server, "a")
    result = run_in_process("drain", "--url", server.url)
    assert result == (0, "Draining, with 1 request in flight. `inferpulse resume` undoes it.\n", "")
    assert server.health() == (503, "draining", ["draining"])
    assert run_in_process("resume", "--url", server.url, "--json").json["status"] == "accepting"
    assert server.post().status_code == 200


def test_waiting_shows_progress_until_the_node_is_idle(serve):
    server = serve()
    hold_request(server, "a")
    hold_request(server, "b")
    with Running("drain", "--wait", "--url", server.url) as drain:
        drain.wait_for_output("2 requests in flight")
        server.open_gate("a")
        drain.wait_for_output("1 request in flight")
        server.open_gate("b")
        assert drain.wait()[:2] == (0, "Drained: 2 requests finished, 0 cut off.\n")


def test_a_timeout_cuts_requests_and_that_is_not_success(serve):
    server = serve()
    hold_request(server, "a")
    result = run_in_process("drain", "--wait", "--timeout", "10ms", "--json", "--url", server.url)
    assert (result.code, result.json["cut"], result.json["finished"]) == (1, 1, 0)
    assert server.ended("a")["reason"] == "drain_timeout"


def test_a_resume_by_someone_else_is_not_a_finished_drain(serve):
    server = serve()
    hold_request(server, "a")
    with Running("drain", "--wait", "--url", server.url) as drain:
        drain.wait_for_output("1 request in flight")
        server.admin.delete("/pulse/drain")
        result = drain.wait()
    assert result[:2] == (1, "Not drained: the node was resumed, with 1 request in flight.\n")


def test_ctrl_c_ends_the_wait_and_not_the_drain(serve):
    server = serve()
    hold_request(server, "a")
    with Running("drain", "--wait", "--url", server.url) as drain:
        drain.wait_for_output("1 request in flight")
        result = drain.interrupt()
    assert result.code == 130
    assert result.err.splitlines()[-1].startswith("inferpulse: Stopped waiting.")
    assert server.health()[1] == "draining"


def test_waiting_ends_when_the_node_hangs_behind_a_gateway(monkeypatch):
    monkeypatch.setattr(draining, "POLL_S", 0)
    app, hung = FastAPI(), asyncio.Event()
    app.post("/pulse/drain")(hung.wait)
    app.get("/pulse/state")(lambda: Response(status_code=504))
    with contextlib.closing(ThreadServer(app)) as gateway:
        assert "HTTP 504" in run_in_process("drain", "--wait", "--url", gateway.url).failed(3)


def test_resume_says_when_the_node_is_still_not_ready(serve):
    server = serve()
    server.pulse.engine.died()
    wait_until(lambda: server.health()[1] == "unavailable")
    result = run_in_process("resume", "--url", server.url)
    assert result[:2] == (1, "Resumed. The node is unavailable (engine_dead).\n")
    server.pulse._get_runtime().node.drain.begin(final=True)  # as SIGTERM does
    assert "cannot resume" in run_in_process("resume", "--url", server.url).failed(1)


def test_each_of_several_nodes_is_drained_and_named_though_one_is_down(serve):
    first, second = serve(), serve()
    with nothing_listening() as down:
        urls = [word for url in (first.url, down, second.url) for word in ("--url", url)]
        result = run_in_process("drain", "--wait", *urls)
        assert [node.health()[1] for node in (first, second)] == ["draining"] * 2
        resumed = run_in_process("resume", "--json", *urls).json["nodes"]
    assert (result.code, down in result.err) == (3, True)
    assert result.out.splitlines() == [
        f"127.0.0.1:{node.port}: Drained: 0 requests finished, 0 cut off."
        for node in (first, second)
    ]
    assert [node.get("status") for node in resumed] == ["accepting", None, "accepting"]


def test_a_command_for_one_node_refuses_two():
    assert "takes one --url" in run_in_process("trace", "--url", "a:1", "--url", "b:1").failed(2)


def test_untracked_work_that_remains_is_named(serve):
    server = serve()
    server.stream("/predict", script=["a", {"gate": "never"}])
    result = run_in_process("drain", "--wait", "--timeout", "0", "--url", server.url)
    assert (result.code, result.out.endswith("in flight, and POST /predict.\n")) == (1, True)
