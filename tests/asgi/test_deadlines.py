import asyncio
import contextlib
import json

import httpx
import openai
import pytest
from fastapi import BackgroundTasks, FastAPI
from starlette.middleware.base import BaseHTTPMiddleware

import inferpulse
from tests.support.client import CHAT, data_of, ending, kinds
from tests.support.frames import ANSWER, COMPLETION, ROLE, TOKEN
from tests.support.scripted_app import create_app
from tests.support.servers import ThreadServer
from tests.support.waiting import wait_until

HOLD = {"gate": "never"}


def after(node, clock, seconds):
    wait_until(lambda: node.app.state.waiting)
    clock.advance(seconds)


def test_a_queue_deadline_is_a_504_that_clients_do_not_retry(serve, clock):
    node = serve(clock=clock, max_concurrent=1, max_queue=1)
    node.stream(script=[HOLD])
    connection = node.send_raw("late")
    node.reached("late", "request_queued")
    clock.advance(30)
    answer = connection.recv(4096)
    assert answer.startswith(b"HTTP/1.1 504")
    assert b"x-should-retry: false" in answer
    assert ending(node.ended("late")) == ("timed_out", "queue_timeout")
    wait_until(lambda: node.state()["capacity"]["queued"] == 0)


def test_a_deadline_in_mid_stream_makes_the_client_raise_and_the_app_stop(serve, clock):
    node = serve(clock=clock, request_timeout=10, first_token_timeout=1)
    stream = node.openai().chat.completions.create(
        model="m", messages=[], stream=True, extra_body={"script": [TOKEN, HOLD]}
    )
    after(node, clock, 9)
    assert node.timeline(stream.response)["outcome"] is None
    clock.advance(1)
    with pytest.raises(openai.APIError, match="did not finish in time"):
        list(stream)
    assert data_of(node.ended(stream.response), "generation_timed_out")["chunks"] == 1
    wait_until(lambda: node.app.state.stopped)


def test_a_role_chunk_and_keep_alives_do_not_meet_the_first_token_deadline(serve, clock):
    node = serve(clock=clock, first_token_timeout=5)
    response = node.stream(script=[ROLE, ": keep-alive\n\n", HOLD])
    after(node, clock, 5)
    assert b'"code":"first_token_timeout"' in response.read()


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ({"before": [{"gate": "go"}], "json": COMPLETION}, "completed"),
        (
            {"stream": True, "script": ["a", {"gate": "go"}], "media_type": "text/plain"},
            "completed",
        ),
        ({"before": [{"hook": "queued"}, {"gate": "go"}], "json": COMPLETION}, "timed_out"),
    ],
    ids=["not streaming", "unreadable stream", "not streaming, with hooks"],
)
def test_a_first_token_is_only_late_where_it_could_be_seen(serve, clock, body, outcome):
    node = serve(clock=clock, first_token_timeout=5)
    node.send_raw("it", **body)
    after(node, clock, 6)
    node.open_gate("go")
    assert node.ended("it")["outcome"] == outcome


def test_a_score_has_no_first_token_to_be_late(serve, clock):
    node = serve(clock=clock, first_token_timeout=5)
    node.send_raw("it", path="/v1/score", before=[{"hook": "queued"}, {"gate": "go"}], json={})
    after(node, clock, 6)
    node.open_gate("go")
    assert node.ended("it")["outcome"] == "completed"


def test_a_cut_inside_a_frame_breaks_the_connection_and_never_ends_cleanly(serve, clock):
    node = serve(clock=clock, request_timeout=10)
    response = node.stream(script=[TOKEN, TOKEN[:20], HOLD])
    after(node, clock, 10)
    with pytest.raises(httpx.RemoteProtocolError):
        response.read()


def test_a_line_delimited_stream_gets_its_error_as_a_line(serve, clock):
    node = serve(clock=clock, request_timeout=10)
    line = json.dumps({"message": {"content": "a"}, "done": False}) + "\n"
    response = node.stream("/api/chat", script=[line, HOLD], media_type="application/x-ndjson")
    after(node, clock, 10)
    assert json.loads(response.read().splitlines()[1]) == {
        "error": "The request did not finish in time."
    }


def test_an_app_that_ignores_the_disconnect_holds_its_slot_until_it_is_cancelled(serve, clock):
    node = serve(clock=clock, request_timeout=10, max_concurrent=1)
    connection = node.send_raw("deaf", before=[HOLD])
    after(node, clock, 10)
    assert connection.recv(4096).startswith(b"HTTP/1.1 504")
    assert (node.post().status_code, node.app.state.stopped) == (429, [])
    clock.advance(1)
    wait_until(lambda: node.state()["capacity"]["free_requests"] == 1)
    assert len(node.app.state.stopped) == 1


def test_what_the_app_sends_after_a_cut_is_discarded(serve, clock, caplog):
    node = serve(clock=clock, request_timeout=10, max_concurrent=1)
    node.send_raw("late", before=[{"gate": "go"}], script=ANSWER)
    after(node, clock, 10)
    node.ended("late")
    node.open_gate("go")
    wait_until(lambda: node.state()["capacity"]["free_requests"] == 1)
    assert kinds(node.timeline("late"))[-1] == "request_timed_out"
    assert not caplog.records


def test_a_client_that_does_not_read_cannot_hold_a_slot_past_the_deadline(serve, clock):
    node = serve(clock=clock, request_timeout=10, max_concurrent=1)
    node.send_raw("stuck", stream=True, script=[{"repeat": TOKEN * 500, "times": 5000}])
    node.reached("stuck", "first_token_produced")
    clock.advance(10)
    assert node.ended("stuck")["outcome"] == "timed_out"
    wait_until(lambda: node.state()["capacity"]["free_requests"] == 1)


def test_background_work_after_the_answer_is_not_cut(serve, clock):
    app, go, done = FastAPI(), asyncio.Event(), []

    async def background():
        await go.wait()
        done.append(True)

    @app.post(CHAT)
    async def chat(tasks: BackgroundTasks):
        tasks.add_task(background)
        return COMPLETION

    @app.post("/gates/go")
    async def open_gate():
        go.set()

    node = serve(app, clock=clock, request_timeout=10)
    node.ended(node.post())
    for _ in range(2):
        clock.advance(10)
        node.health()
    node.open_gate("go")
    assert wait_until(lambda: done)


@pytest.mark.parametrize("outer_middleware", [False, True])
def test_a_cut_stream_that_can_take_no_error_frame_never_ends_cleanly(
    serve, clock, outer_middleware
):
    wrapped = inferpulse.Middleware(
        create_app(), inferpulse.Config(request_timeout=5, strict=True), clock=clock
    )
    outer = BaseHTTPMiddleware(wrapped, lambda request, call_next: call_next(request))
    with contextlib.closing(ThreadServer(outer if outer_middleware else wrapped)) as node:
        response = node.stream(script=["word ", {"gate": "never"}], media_type="text/plain")
        words = response.iter_bytes()
        assert next(words) == b"word "
        clock.advance(6)
        wait_until(lambda: clock.advance(1) or wrapped.app.state.stopped)
        with pytest.raises(httpx.RemoteProtocolError):
            list(words)
