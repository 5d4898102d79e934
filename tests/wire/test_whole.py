"""`completed` needs an answer, and its ending for every choice."""

import json

import pytest

from inferpulse.server.wire.dialects import openai
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.response import open_reader
from tests.support.client import ending
from tests.support.frames import COMPLETION, DONE, ROLE, STOP, TOKEN, sse
from tests.wire.streams import CHAT, CLAUDE_OPENING, JSON, RESPONSES_OPENING, SSE
from tests.wire.test_readers import read


def choice(index, finish=None):
    return sse({"choices": [{"index": index, "delta": {"content": "a"}, "finish_reason": finish}]})


def llama(index, stop):
    return sse({"index": index, "content": "a", "stop": stop})


def body(*finishes):
    return json.dumps({"choices": [{"message": {}, "finish_reason": word} for word in finishes]})


def answer(*choices, **fields):
    return json.dumps({"choices": list(choices), **fields})


SAID = {"message": {"content": "a"}}
WARM = [choice(0)] * 3
CUT, EMPTY = "stream_incomplete", "no_response"


@pytest.mark.parametrize(
    ("path", "content_type", "pieces", "error"),
    [
        (CHAT, SSE, [*WARM, choice(1), choice(0, "stop")], CUT),
        (CHAT, SSE, [*WARM, choice(1), choice(1, "stop"), DONE], CUT),
        (CHAT, SSE, [choice(1), choice(1), choice(0), choice(1, "stop")], CUT),
        (CHAT, SSE, [choice(0), choice(1), choice(2), choice(0, "stop"), choice(1, "stop")], CUT),
        (CHAT, SSE, [*WARM, choice(1), choice(1, "stop"), choice(0, "length")], None),
        (CHAT, SSE, [TOKEN, DONE], None),
        (CHAT, SSE, [ROLE, DONE], CUT),
        (CHAT, SSE, [ROLE, STOP, DONE], None),
        (CHAT, SSE, [TOKEN[:30]], CUT),
        ("/v1/messages", SSE, [*CLAUDE_OPENING, DONE], CUT),
        ("/v1/responses", SSE, [*RESPONSES_OPENING, DONE], CUT),
        ("/completion", SSE, [llama(0, False), llama(1, False), llama(0, True)], CUT),
        ("/completion", SSE, [llama(1, False), llama(0, True), llama(1, True)], None),
        (CHAT, JSON, [body("stop", None)], CUT),
        (CHAT, JSON, [body(None)], CUT),
        (CHAT, JSON, [body("stop", "length")], None),
        (CHAT, JSON, [body("stop")[:-1]], CUT),
        # A document with output needs no finish reason.
        (CHAT, JSON, [answer(SAID)], None),
        (CHAT, JSON, [answer({**SAID, "finish_reason": ""}), "\n"], None),
        (CHAT, JSON, [answer({**SAID, "finish_reason": None}, {"finish_reason": "stop"})], None),
        (CHAT, JSON, [answer({"message": {"tool_calls": [{"id": "a"}]}})], None),
        ("/v1/completions", JSON, [answer({"text": "a", "finish_reason": ""}), "\n"], None),
        ("/v1/messages", JSON, ['{"type": "message", "content": [{"text": "a"}]}'], None),
        ("/v1/responses", JSON, ['{"object": "response", "output": [{"type": "message"}]}'], None),
        # Unless something says that it is not whole.
        (CHAT, JSON, [answer(SAID, {"message": {"content": ""}})], CUT),
        (CHAT, JSON, [answer({"delta": {"content": "a"}})], CUT),
        (CHAT, JSON, [answer(SAID)[:-1]], CUT),
        (CHAT, JSON, [answer({**SAID, "finish_reason": "error"})], "engine_error"),
        (
            "/v1/responses",
            JSON,
            ['{"object": "response", "status": "in_progress", "output": [{}]}'],
            CUT,
        ),
        (CHAT, b"", [body("stop")[:20]], CUT),
        ("/rerank", JSON, ['[{"score": 0.5}, {"sc'], CUT),
        ("/v1/messages", JSON, ['{"type": "message", "stop_reason": null}'], CUT),
        ("/v1/responses", JSON, ['{"object": "response", "status": "in_progress"}'], CUT),
        ("/v1/responses", JSON, ['{"object": "response", "status": "queued"}'], None),
        ("/api/generate", JSON, ['{"response": "a", "done": false}'], CUT),
        (CHAT, JSON, [body()], EMPTY),
        (CHAT, JSON, [], EMPTY),
        (CHAT, JSON, [" \n", " "], EMPTY),
        (CHAT, JSON, ["null"], EMPTY),
        (CHAT, SSE, [], EMPTY),
        (CHAT, SSE, [": ping\n\n", DONE], EMPTY),
        ("/v1/embeddings", b"text/plain", [], EMPTY),
        # Formats with no sign of an ending.
        (CHAT, SSE, ["bare", " text"], None),
        (CHAT, JSON, ['{"answer": "mine"}'], None),
        (CHAT, b"text/plain", ["pong"], None),
        ("/generate", SSE, ["data: pong\n\n"], None),
        ("/generate", b"text/plain", [], None),
        ("/generate", b"", ["[a text that begins so"], None),
        ("/v1/audio/transcriptions", b"text/plain", [], None),
        ("/invocations", JSON, ['{"choices": []}'], None),
    ],
)
def test_what_is_whole(path, content_type, pieces, error):
    assert read(path, content_type, pieces).error == error
    assert read(path, content_type, list("".join(pieces))).error == error


@pytest.mark.parametrize(("closing", "error"), [("", CUT), (DONE, None)])
def test_a_choice_that_was_asked_for_and_never_began(closing, error):
    response = ParsedResponse(choices_requested=2)
    reader = open_reader(openai.DIALECT, response, SSE, b"")
    reader.feed((choice(0, "stop") + closing).encode(), 0.0)
    reader.close(0.0)
    assert response.error == error


def test_a_large_document_with_no_finish_reason_is_whole():
    assert read(CHAT, JSON, [answer({"message": {"content": "a" * 3_000_000}})]).error is None


def test_numbers_that_only_python_writes_do_not_break_an_answer():
    answer = read(CHAT, JSON, [json.dumps({**COMPLETION, "logprob": float("-inf")})])
    assert (answer.error, answer.unparsed, answer.output_tokens) == (None, None, 3)


def test_the_outcome_follows(serve):
    node = serve(inference_paths=["/predict"])
    one_of_two = node.post(script=[choice(0), choice(1), choice(0, "stop")])
    assert ending(node.ended(one_of_two)) == ("failed", CUT)
    never_began = node.post(n=2, script=[choice(0), choice(0, "stop")])
    assert ending(node.ended(never_began)) == ("failed", CUT)
    assert ending(node.ended(node.post(script=[]))) == ("failed", EMPTY)
    assert node.ended(node.post("/predict", script=[]))["outcome"] == "completed"
    assert node.ended(node.post(json=None, status=202))["outcome"] == "completed"


def test_a_stream_of_embeddings_does_not_end_with_its_first():
    response = ParsedResponse()
    reader = open_reader(openai.DIALECT, response, SSE, b"")
    for _ in range(2):
        reader.feed(sse({"object": "list", "data": [0.5]}).encode(), 0.0)
    assert (response.ended, response.other_frames) == (False, 2)
    reader.close(0.0)
    assert response.error is None
