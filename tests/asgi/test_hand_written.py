"""What a server that speaks no dialect gets: hints of its routes, and its text streams timed."""

import json
import logging

import pytest
from fastapi import FastAPI

from inferpulse.server.http.untracked import MAX_HINTS
from tests.support.client import data_of, ending
from tests.support.waiting import wait_until

WORDS = ["d", "a", " river", " runs", ": on"]


def hints(node):
    return {key: text for key, text in node.state()["node"]["warnings"].items() if "untr" in key}


@pytest.fixture
def app():
    app, users = FastAPI(), FastAPI()
    app.post("/ask")(lambda: "an answer")
    users.post("/{user}/notes/{number}")(lambda user, number: "an answer")
    app.mount("/users", users)
    for number in range(2 * MAX_HINTS):
        app.post(f"/other{number}")(lambda: "an answer")
    return app


def test_an_untracked_route_is_named_once_with_the_setting(serve, app, caplog):
    node = serve(app)
    with caplog.at_level(logging.WARNING, "inferpulse"):
        for _ in range(3):
            assert node.post("/ask", prompt="Hi").json() == "an answer"
        wait_until(lambda: caplog.records)
    (hint,) = hints(node).values()
    assert "POST /ask is not tracked" in hint
    assert "inference_paths" in hint
    assert [record.getMessage() for record in caplog.records] == [f"inferpulse: {hint}"]


def test_a_hint_names_the_route_as_the_setting_takes_it(serve, app):
    node = serve(app)
    for user in ("secret", "notes"):
        node.http.post(f"/users/{user}/notes/7?prompt=Hi").raise_for_status()
    assert list(hints(node)) == ["untracked:/users/{user}/notes/{number}"]


def test_no_hint_is_given_for_a_missing_route_a_tracked_one_or_one_with_no_input(serve, app):
    node = serve(app, inference_paths=["/other0"])
    assert node.post("/made-up", prompt="Hi").status_code == 404
    node.post("/other0", prompt="Hi").raise_for_status()
    node.http.post("/ask").raise_for_status()
    assert hints(node) == {}


def test_hints_are_bounded(serve, app):
    node = serve(app)
    for number in range(2 * MAX_HINTS):
        node.post(f"/other{number}", prompt="Hi")
    assert len(hints(node)) == MAX_HINTS


@pytest.mark.parametrize(
    ("media_type", "frame"),
    [
        ("text/plain", str),
        ("text/markdown", str),
        (None, str),
        ("text/event-stream", "data: {}\n\n".format),
        (None, lambda word: json.dumps({"output": word}) + "\n"),
    ],
    ids=["plain", "markdown", "no type", "events", "JSON lines"],
)
def test_a_stream_of_text_has_a_first_output_and_chunks_but_no_tokens(
    serve, clock, media_type, frame
):
    node = serve(clock=clock, inference_paths=["/predict"])
    script = ["\n", {"gate": "first"}, *map(frame, WORDS), {"gate": "last"}, frame(".")]
    if media_type == "text/event-stream":
        script[0] = ": waiting\n\n"
    response = node.stream("/predict", media_type=media_type, script=script)
    wait_until(lambda: node.app.state.waiting)
    assert node.timeline(response)["ttft_s"] is None
    clock.advance(2)
    node.open_gate("first")
    node.reached(response, "first_token_produced")
    wait_until(lambda: "last" in node.app.state.waiting)
    clock.advance(3)
    node.open_gate("last")
    assert response.read().decode() == script[0] + "".join(map(frame, [*WORDS, "."]))
    timeline = node.ended(response)
    assert (ending(timeline), timeline["ttft_s"]) == (("completed", None), 2)
    assert (timeline["input_tokens"], timeline["output_tokens"]) == (None, None)
    generated = data_of(timeline, "generation_completed")
    assert (generated["chunks"], generated["longest_gap_s"]) == (6, 3)
    assert generated["time_per_output_token_s"] is None


def test_a_stream_of_other_bytes_has_no_first_output(serve):
    node = serve(inference_paths=["/predict"])
    timeline = node.ended(node.post("/predict", media_type="audio/wav", script=WORDS))
    assert (timeline["outcome"], timeline["ttft_s"]) == ("completed", None)
