"""Wrapping an app must not change what it or its clients see."""

import asyncio
import contextvars
import gzip
import hashlib
import os
import pickle

import pytest
from fastapi import APIRouter, FastAPI, Request, WebSocket
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.testclient import TestClient

import inferpulse
from inferpulse.server.wire.response import StreamReader
from inferpulse.testing import capture_events
from tests.support.client import CHAT, TOKEN, ending
from tests.support.frames import ANSWER, COMPLETION
from tests.support.scripted_app import create_app
from tests.support.waiting import wait_until

START = {"type": "http.response.start", "status": 200, "headers": []}
END = {"type": "http.response.body", "body": b"{}"}
SCOPE = {"type": "http", "method": "POST", "path": CHAT, "headers": []}


def wrapped(app, **settings):
    config = inferpulse.Config(strict=True, admin_token=TOKEN, app_health_path=None, **settings)
    return inferpulse.Middleware(app, config)


async def discard(message):
    pass


def uploading(*parts):
    """A server's `receive`: the parts, then silence."""
    unread = list(parts)

    async def receive():
        if not unread:
            await asyncio.Event().wait()
        return {"type": "http.request", "body": unread.pop(0), "more_body": bool(unread)}

    receive.unread = unread
    return receive


async def answer_plainly(scope, receive, send):
    await send(dict(START))
    await send(END)


async def let_tasks_run():
    for _ in range(50):
        await asyncio.sleep(0)


def test_each_chunk_is_passed_on_before_the_next_exists(serve):
    node = serve()
    chunks = node.stream(script=["data: one", {"gate": "seen"}, "\n\ndata: two\n\n"]).iter_raw()
    assert next(chunks) == b"data: one"
    node.open_gate("seen")
    assert b"".join(chunks) == b"\n\ndata: two\n\n"


def test_a_compressed_body_passes_through_and_is_read(serve):
    app = create_app()
    app.add_middleware(GZipMiddleware, minimum_size=1)
    node = serve(app)
    response = node.post(json=COMPLETION)
    assert (response.headers["content-encoding"], response.json()) == ("gzip", COMPLETION)
    timeline = node.ended(response)
    assert (timeline["unparsed"], timeline["output_tokens"]) == (None, 3)
    unknown = node.ended(node.post(json=COMPLETION, headers={"content-encoding": "compress"}))
    assert (unknown["outcome"], unknown["unparsed"]) == ("completed", "compressed")
    assert node.metric("inferpulse_unparsed_requests_total", reason="compressed") == 1


def test_a_huge_response_passes_through_and_is_read(serve):
    node, body = serve(), {**COMPLETION, "padding": "x" * 2_000_000}
    response = node.post(json=body)
    assert response.json() == body
    timeline = node.ended(response)
    assert (timeline["unparsed"], timeline["output_tokens"]) == (None, 3)


@pytest.mark.parametrize("limit", [None, 1], ids=["no limit", "with admission"])
def test_the_app_gets_any_request_body_unchanged(serve, limit):
    app = FastAPI()

    @app.post(CHAT)
    async def digest(request: Request):
        return hashlib.sha256(await request.body()).hexdigest()

    node = serve(app, max_concurrent=limit, max_queue=1)
    bodies = [
        b'{"stream":true}',
        b"",
        b"{not json",
        b"[" * 99999,
        gzip.compress(b"{}"),
        b"x" * 5_000_000,
    ]
    for body in bodies:
        assert node.http.post(CHAT, content=body).json() == hashlib.sha256(body).hexdigest()


def test_routers_mounts_and_a_root_path_are_tracked_once(serve):
    app, router, mounted = FastAPI(), APIRouter(), create_app()
    router.post("/chat/completions")(lambda: COMPLETION)
    app.include_router(router, prefix="/team/v1")
    app.mount("/llm", mounted)
    inferpulse.instrument(mounted)
    node = serve(app, uvicorn={"root_path": "/edge"})
    for path in ("/team/v1/chat/completions", "/llm/v1/chat/completions"):
        response = node.post(path)
        assert len(response.headers.get_list("x-pulse-request-id")) == 1
        assert (node.ended(response)["path"], node.ended(response)["output_tokens"]) == (path, 3)
    assert node.health() == (200, "accepting", [])


def test_other_routes_and_websockets_are_untouched():
    app = create_app()
    app.get("/pulse/mine")(lambda: "the app's")

    @app.websocket(CHAT)
    async def echo(socket: WebSocket):
        await socket.accept()
        await socket.send_text(await socket.receive_text())

    with capture_events(inferpulse.instrument(app)) as events, TestClient(app) as client:
        assert "x-pulse-request-id" not in client.post("/gates/a").headers
        assert client.get("/pulse/mine").json() == "the app's"
        with client.websocket_connect(CHAT) as socket:
            socket.send_text("hello")
            assert socket.receive_text() == "hello"
    assert "request_received" not in events.kinds()
    assert events.kinds()[-1] == "node_stopped"


def test_a_subscriber_that_raises_is_counted_and_logged_once(serve, caplog):
    node = serve(expect_errors=True)
    node.pulse.subscribe(lambda event: 1 / 0, kinds=["request_completed"])
    assert [node.post().text for _ in range(3)] == ["".join(ANSWER)] * 3
    wait_until(lambda: node.metric("inferpulse_internal_errors_total", site="subscriber") == 3)
    assert wait_until(lambda: caplog.text.count("ZeroDivisionError in subscriber")) == 1


def test_a_parser_that_raises_changes_no_byte_unless_strict(serve, monkeypatch):
    monkeypatch.setattr(StreamReader, "feed", lambda *_: 1 / 0)
    node = serve(strict=False, expect_errors=True)
    response = node.post()
    assert response.text == "".join(ANSWER)
    timeline = node.ended(response)
    assert (timeline["outcome"], timeline["unparsed"]) == ("completed", "internal_error")
    assert node.metric("inferpulse_internal_errors_total", site="wire_reader") == 1
    with pytest.raises(ZeroDivisionError):
        TestClient(wrapped(create_app())).post(CHAT, json={})


def test_the_app_runs_in_the_callers_task_and_its_context_and_exception_pass_out():
    variable, error, tasks = contextvars.ContextVar("v"), KeyError("mine"), []

    async def app(scope, receive, send):
        tasks.append(asyncio.current_task())
        variable.set(variable.get() + " and inside")
        raise error

    async def call():
        variable.set("outside")
        with pytest.raises(KeyError) as caught:
            await wrapped(app)(dict(SCOPE), uploading(b""), discard)
        assert (caught.value, tasks) == (error, [asyncio.current_task()])
        assert variable.get() == "outside and inside"
        assert inferpulse.current_request().id is None

    asyncio.run(call())


def test_back_pressure_holds_in_both_directions():
    sent, blocked = [], asyncio.Event()

    async def app(scope, receive, send):
        await send(dict(START))
        for number in range(9):
            await send({"type": "http.response.body", "body": b"x", "more_body": True})
            sent.append(number)

    async def clogged(message):
        if message["type"] == "http.response.body":
            blocked.set()
            await asyncio.Event().wait()

    async def call():
        receive = uploading(*[b"x"] * 9)
        task = asyncio.create_task(wrapped(app)(dict(SCOPE), receive, clogged))
        await blocked.wait()
        await let_tasks_run()
        assert (sent, len(receive.unread)) == ([], 8)
        task.cancel()

    asyncio.run(call())


@pytest.mark.parametrize(
    ("messages", "server_error", "expected"),
    [
        ([], None, ("failed", "no_response")),
        ([START], None, ("failed", "stream_incomplete")),
        ([START, END], ConnectionResetError, ("cancelled", "client_disconnected")),
        ([START, END], asyncio.CancelledError, ("cancelled", "server_cancelled")),
    ],
)
def test_every_way_that_a_call_can_end_has_an_outcome(messages, server_error, expected):
    async def app(scope, receive, send):
        for message in messages:
            await send(dict(message))

    async def send(message):
        if server_error:
            raise server_error

    async def call():
        return await asyncio.gather(
            middleware(dict(SCOPE), uploading(b""), send), return_exceptions=True
        )

    middleware = wrapped(app)
    with capture_events(middleware.pulse) as events:
        (result,) = asyncio.run(call())
    assert isinstance(result, server_error or type(None))
    assert (events[-1].kind, events[-1].data["reason"]) == (f"request_{expected[0]}", expected[1])


def test_a_client_that_asks_before_uploading_is_not_told_to_unless_the_app_reads(serve):
    app = FastAPI()
    app.post(CHAT, status_code=401)(lambda: "no")
    connection = serve(app).connect()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 9\r\n\r\n"
    connection.sendall(head.encode())
    assert connection.recv(100).startswith(b"HTTP/1.1 401")


def test_an_app_with_no_lifespan_starts_at_its_first_request(serve):
    node = serve(wrapped(answer_plainly), uvicorn={"lifespan": "off"})
    assert ending(node.ended(node.post())) == ("completed", None)
    assert node.health() == (200, "accepting", [])


def test_two_instances_keep_apart_and_instrumenting_twice_is_once(serve):
    one, other = serve(), serve()
    assert inferpulse.instrument(one.app) is one.pulse
    one.ended(one.post())
    assert [node.state()["totals"]["received"] for node in (one, other)] == [1, 0]
    with pytest.raises(TypeError, match=r"inferpulse\.Middleware"):
        inferpulse.instrument(answer_plainly)


def test_a_test_client_works_without_a_lifespan_and_with_one_twice():
    app = create_app()
    inferpulse.instrument(app, inferpulse.Config(strict=True))
    for _ in range(2):
        assert TestClient(app).get("/health").status_code == 200
    for _ in range(2):
        with TestClient(app) as client:
            assert client.post(CHAT, json={}).text == "".join(ANSWER)


def state_after_one_request(middleware):
    client = TestClient(middleware, headers={"authorization": f"Bearer {TOKEN}"})
    client.post(CHAT)
    return client.get("/pulse/state").json()


def test_a_used_middleware_can_be_pickled_and_the_copy_starts_afresh():
    middleware = wrapped(answer_plainly, max_concurrent=3)
    original = state_after_one_request(middleware)
    copy = state_after_one_request(pickle.loads(pickle.dumps(middleware)))
    assert copy["instance"] != original["instance"]
    assert (copy["totals"]["received"], copy["capacity"]["max_concurrent"]) == (1, 3)


def test_a_forked_child_starts_afresh():
    middleware = wrapped(answer_plainly)
    parent = state_after_one_request(middleware)
    if (pid := os.fork()) == 0:
        try:
            child = state_after_one_request(middleware)
            os._exit(child["totals"]["received"] + 10 * (child["instance"] != parent["instance"]))
        finally:
            os._exit(99)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 11
