"""A drain waits for all that the app and the engine are doing, tracked or not."""

import asyncio
import concurrent.futures
import threading

import pytest
from fastapi import WebSocket
from websockets.sync.client import connect

from tests.support.scripted_app import create_app
from tests.support.servers import UVICORN, ProcessServer
from tests.support.waiting import wait_until

UNTRACKED = "/predict"


def begin_untracked(node, gate):
    node.send_raw(gate, UNTRACKED, before=[{"gate": gate}], json={})
    wait_until(lambda: gate in node.app.state.waiting)


def remaining(node):
    return node.admin.post("/pulse/drain").json()["remaining"]


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        yield pool


def drain_and_wait(pool, node, query=""):
    waiting = pool.submit(lambda: node.admin.post(f"/pulse/drain?wait=true{query}").json())
    node.events.wait_for("node_draining")
    return waiting


def test_it_waits_for_what_began_before_its_notice_ended_and_no_other(serve, clock, pool):
    node = serve(clock=clock, drain_notice=5)
    begin_untracked(node, "before")
    waiting = drain_and_wait(pool, node)
    begin_untracked(node, "in-notice")
    clock.advance(6)
    begin_untracked(node, "after")
    assert remaining(node) == ["POST /predict (2)"]
    node.open_gate("before")
    wait_until(lambda: remaining(node) == ["POST /predict"])
    assert not waiting.done()
    node.open_gate("in-notice")
    assert waiting.result(20)["remaining"] == []


def test_at_its_timeout_it_names_a_websocket_and_the_engines_work(serve, clock, pool):
    app = create_app()

    @app.websocket("/v1/realtime")
    async def realtime(socket: WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_text(text)

    node = serve(app, clock=clock)
    node.pulse.engine.set_hooks("api", is_busy=lambda: True)
    with connect(f"ws://127.0.0.1:{node.port}/v1/realtime", proxy=None) as session:
        clock.advance(1)
        waiting = drain_and_wait(pool, node, "&timeout=10")
        clock.advance(9)
        assert not waiting.done()
        clock.advance(3)
        assert waiting.result(20)["remaining"] == ["WEBSOCKET /v1/realtime", "work in the engine"]
        session.send("still open")
        assert session.recv() == "still open"


def test_it_ends_when_the_engine_has_finished_its_own_work(serve, clock, pool):
    node, transferred = serve(clock=clock), threading.Event()
    node.pulse.engine.set_hooks("api", is_busy=lambda: not transferred.is_set())
    waiting = drain_and_wait(pool, node)
    clock.advance(600)
    assert not waiting.done()
    transferred.set()
    clock.advance(1)
    assert waiting.result(20)["remaining"] == []


def test_probes_and_our_own_streams_are_not_work(serve, clock):
    app, probed = create_app(), []

    @app.get("/ping")
    async def ping():
        probed.append(True)
        await asyncio.Event().wait()

    node = serve(app, clock=clock)
    node.follow_events()
    node.connect().sendall(b"GET /ping HTTP/1.1\r\nhost: x\r\n\r\n")
    wait_until(lambda: probed)
    clock.advance(1)
    assert node.admin.post("/pulse/drain?wait=true").json()["remaining"] == []


def test_ping_is_the_apps_while_the_node_is_ready(serve):
    app = create_app()
    app.api_route("/ping", methods=["GET", "POST"])(lambda: "pong")
    node = serve(app)
    assert node.http.get("/ping").json() == "pong"
    node.admin.post("/pulse/drain")
    assert [node.http.request(m, "/ping").status_code for m in ("GET", "POST")] == [503, 503]


def test_after_sigterm_untracked_work_gets_the_drains_time_and_is_then_named(tmp_path):
    with ProcessServer(UVICORN, tmp_path, drain_timeout=2, drain_notice=0) as server:
        events = server.wait_until_ready().follow_events()
        finishing = server.stream(UNTRACKED, script=["a", {"file": str(tmp_path / "go")}, "b"])
        server.stream(UNTRACKED, script=["a", {"gate": "never"}])
        server.terminate()
        events.wait_for("node_draining")
        (tmp_path / "go").touch()
        assert finishing.read() == b"ab"
        events.wait_for("warning_raised", key="work_undone", timeout=30)
        assert server.process.wait(30) != 1
    assert "stopping with work undone: POST /predict" in server.log
