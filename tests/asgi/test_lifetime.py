"""A request lasts as long as its work, and is whole once its answer is."""

import asyncio
import concurrent.futures
import json
import queue
import threading

import pytest
from fastapi import BackgroundTasks, FastAPI
from fastapi.responses import JSONResponse

import inferpulse
from inferpulse.server.requests.lifetime import BACKGROUND_SILENCE_S
from inferpulse.testing import capture_events
from tests.support.client import CHAT, ending
from tests.support.frames import COMPLETION, DONE, STOP, TOKEN, sse
from tests.support.inside import server_of
from tests.support.waiting import wait_until
from tests.wire.streams import CLAUDE_OPENING, typed

HOLD = {"gate": "never"}
QUEUED = {"id": "resp_1", "object": "response", "status": "queued", "background": True}


def choice(index, finish=None):
    return sse({"choices": [{"index": index, "text": "a", "finish_reason": finish}]})


@pytest.fixture
def jobs(serve):
    """Each route starts the same job in its own way. The job waits for `go`."""
    app, go, handles, tasks = FastAPI(), threading.Event(), queue.Queue(), []

    async def job(request, fails=False):
        request.prefill_started(12)
        request.tokens(2)
        while not go.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        if fails:
            raise KeyError
        request.tokens(3)
        request.finished("length")

    def start(fails=False):
        tasks.append(asyncio.create_task(job(inferpulse.current_request(), fails)))
        return tasks[-1]

    @app.post("/declared")
    async def declared(fails: bool = False, waits: bool = False):
        inferpulse.current_request().continues_in(start(fails))
        await asyncio.sleep(3600 if waits else 0)
        return {"job": 1}

    @app.post("/task")
    async def task():
        start()
        return {"job": 1}

    @app.post("/v1/responses")
    async def responses():
        start()
        return QUEUED

    @app.post("/starlette")
    async def starlette(background: BackgroundTasks):
        background.add_task(job, inferpulse.current_request())
        return {"job": 1}

    @app.post("/accepted")
    async def accepted():
        inferpulse.current_request().queued()
        handles.put(inferpulse.current_request())
        return JSONResponse({"job": 1}, 202)

    def serve_jobs(**settings):
        node = serve(app, inference_paths=["/*"], max_concurrent=1, **settings)
        node.go, node.handles, node.tasks = go, handles, tasks
        return node

    yield serve_jobs
    go.set()


@pytest.mark.parametrize("path", ["/declared", "/task", "/v1/responses", "/starlette"])
def test_background_work_holds_its_slot_and_a_drain_and_is_billed(jobs, path):
    node = jobs()
    response = node.post(path)
    assert response.status_code == 200
    assert node.reached(response, "first_token_produced")["outcome"] is None
    assert node.post(path).status_code == 429
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        drained = pool.submit(node.admin.post, "/pulse/drain?wait=true")
        node.events.wait_for("node_draining", in_flight=1)
        assert not drained.done()
        node.go.set()
        assert drained.result(20).json()["finished"] == 1
    timeline = node.timeline(response)
    assert (ending(timeline), timeline["output_tokens"]) == (("completed", "length"), 5)
    (row,) = node.admin.get("/pulse/usage?since=1h").json()["tenants"]
    assert (row["requests"], row["input_tokens"], row["output_tokens"]) == (1, 12, 5)
    node.admin.delete("/pulse/drain")
    assert node.post(path).status_code == 200


def test_accepted_work_waits_in_the_apps_own_queue(jobs, clock):
    node = jobs(clock=clock)
    response, request = node.post("/accepted"), node.handles.get(timeout=20)
    for report in (request.prefill_started, request.tokens, request.tokens):
        clock.advance(BACKGROUND_SILENCE_S - 1)
        report()
    assert (node.timeline(response)["outcome"], request.cancelled) == (None, False)
    request.finished("eos")
    timeline = node.timeline(response)
    assert (ending(timeline), timeline["output_tokens"]) == (("completed", "stop"), 2)
    assert timeline["duration_s"] == 3 * (BACKGROUND_SILENCE_S - 1)


def test_work_that_is_never_heard_of_again_gives_its_slot_back_and_is_uncounted(jobs, clock):
    node = jobs(clock=clock)
    response = node.post("/accepted")
    clock.advance(BACKGROUND_SILENCE_S + 1)
    assert node.ended(response)["duration_s"] == 0
    assert node.usage()[None]["uncounted_requests"] == 1
    wait_until(lambda: node.state()["capacity"]["free_requests"] == 1)


def test_a_client_need_not_stay_for_declared_work(jobs):
    node = jobs()
    connection = node.send_raw("leaver", "/declared?waits=true")
    node.reached("leaver", "first_token_produced")
    connection.close()
    wait_until(lambda: any(one.answered_at for one in server_of(node.pulse).requests.in_flight()))
    node.go.set()
    assert ending(node.ended("leaver")) == ("completed", "length")


def test_a_task_that_raises_fails_its_request_and_is_still_logged(jobs, caplog):
    node = jobs()
    response = node.post("/declared?fails=true")
    node.go.set()
    timeline = node.ended(response)
    assert (ending(timeline), timeline["output_tokens"]) == (("failed", "exception"), 2)
    assert any(record.exc_info and record.exc_info[0] is KeyError for record in caplog.records)


def test_a_task_that_the_app_cancels(jobs):
    node = jobs()
    response = node.post("/declared")
    node.reached(response, "first_token_produced")
    node.tasks[0].get_loop().call_soon_threadsafe(node.tasks[0].cancel)
    assert ending(node.ended(response)) == ("cancelled", "work_cancelled")


@pytest.mark.parametrize("reason", ["request_timeout", "drain_timeout"])
def test_a_deadline_cancels_the_task(jobs, clock, reason):
    node = jobs(clock=clock, request_timeout=10 if reason == "request_timeout" else None)
    response = node.post("/declared")
    node.reached(response, "first_token_produced")
    if reason == "drain_timeout":
        node.admin.post("/pulse/drain?timeout=10")
    clock.advance(11)
    timeline = node.ended(response)
    assert (ending(timeline), timeline["output_tokens"]) == (("timed_out", reason), 2)
    wait_until(node.tasks[0].cancelled)


def test_tokens_that_a_handler_makes_after_its_client_left_are_counted(serve, clock):
    app = FastAPI()

    @app.post(CHAT)
    def chat():
        request = inferpulse.current_request()
        request.tokens(5)
        wait_until(lambda: request.cancelled)
        request.tokens(4)
        return COMPLETION

    node = serve(app, clock=clock)
    connection = node.send_raw("leaver")
    node.reached("leaver", "first_token_produced")
    connection.close()
    timeline = node.ended("leaver")
    assert (timeline["outcome"], timeline["output_tokens"]) == ("cancelled", 9)


@pytest.mark.parametrize(
    ("path", "body", "script", "outcome"),
    [
        (CHAT, {}, [TOKEN, STOP], "completed"),
        (CHAT, {"n": 2}, [choice(0), choice(1, "stop"), choice(0, "length")], "completed"),
        ("/v1/completions", {"prompt": [1, 2, 3]}, [choice(0, "stop")], "completed"),
        (
            "/v1/messages",
            {},
            [*CLAUDE_OPENING, typed("message_delta", delta={"stop_reason": "end_turn"})],
            "completed",
        ),
        (CHAT, {"media_type": "application/json"}, [json.dumps(COMPLETION)], "completed"),
        (CHAT, {"media_type": "application/json"}, [json.dumps(COMPLETION)[:-1]], "cancelled"),
        (CHAT, {}, [TOKEN], "cancelled"),
        (CHAT, {}, [choice(0), choice(1, "stop")], "cancelled"),
        (CHAT, {"n": 2}, [choice(0, "stop")], "cancelled"),
        ("/v1/completions", {"prompt": ["a", "b"]}, [choice(0, "stop")], "cancelled"),
        (CHAT, {}, [{"hook": "queued", "index": n} for n in (0, 1)] + [STOP], "cancelled"),
    ],
)
def test_a_client_that_leaves_before_the_last_formality(serve, path, body, script, outcome):
    node = serve()
    response = node.stream(path, script=[*script, HOLD, DONE], **body)
    wait_until(lambda: node.app.state.waiting)
    response.close()
    assert node.ended(response)["outcome"] == outcome


@pytest.mark.parametrize(
    ("lost", "kind"), [(DONE, "request_completed"), (STOP, "request_cancelled")]
)
def test_a_server_that_raises_from_send_once_the_client_has_gone(lost, kind):
    async def app(scope, receive, send):
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for frame in (TOKEN, STOP, DONE):
            await send({"type": "http.response.body", "body": frame.encode(), "more_body": True})

    async def send(message):
        if message.get("body") == lost.encode():
            raise ConnectionResetError

    wrapped = inferpulse.Middleware(app, inferpulse.Config(strict=True, app_health_path="none"))
    scope = {"type": "http", "method": "POST", "path": CHAT, "headers": []}
    with capture_events(wrapped.pulse) as events, pytest.raises(ConnectionResetError):
        asyncio.run(wrapped(scope, asyncio.Queue().get, send))
    assert events.of(kind)
