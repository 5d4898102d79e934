"""Only real output, or bytes that we cannot read, count as a stream's output."""

import pytest

from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.response import open_reader
from inferpulse.server.wire.routes import RouteTable
from tests.support.frames import ANSWER, ROLE, TOKEN, chunk, sse, usage
from tests.wire.streams import CHAT, JSON, LLAMA_TOKEN, NDJSON, SSE, lines, typed
from tests.wire.test_readers import read

PLAIN = [": ping\n\n", "\n", "  \n\n", "data: \n\n", "data: {}\n\n", "data: keep-alive\n\n"]
PINGS = [*PLAIN, typed("ping"), "event: ping\ndata: 12:00\n\n", sse({"heartbeat": 17})]


def outputs_after_each(path, content_type, pieces):
    response = ParsedResponse()
    reader = open_reader(RouteTable([]).match(path).dialect, response, content_type, b"")
    counts = []
    for piece in pieces:
        reader.feed(piece.encode(), 0.0)
        counts.append(response.chunks + response.other_frames)
    return counts


def claude(text):
    return typed("content_block_delta", delta={"type": "text_delta", "text": text})


@pytest.mark.parametrize(
    ("path", "content_type", "token", "idle"),
    [
        (
            CHAT,
            SSE,
            TOKEN,
            [
                *(chunk(content=""), chunk(), chunk(content=None), ROLE, chunk(role="assistant")),
                *(chunk(tool_calls=[]), chunk(tool_calls=[{"function": {"arguments": ""}}])),
                *(sse({"choices": []}), usage(7, 2), *PINGS),
            ],
        ),
        ("/v1/messages", SSE, claude("a"), [claude(""), typed("content_block_stop"), *PINGS]),
        (
            "/v1/responses",
            SSE,
            typed("response.output_text.delta", delta="a"),
            [typed("response.output_text.delta", delta=""), typed("response.in_progress"), *PINGS],
        ),
        ("/completion", SSE, LLAMA_TOKEN, [sse({"content": "", "stop": False}), *PINGS]),
        *(
            (
                "/api/generate",
                content_type,
                *lines({"response": "a", "done": False}),
                [*lines({"response": "", "done": False}, {}, {"type": "ping"}), " \n"],
            )
            for content_type in (NDJSON, JSON)
        ),
        ("/generate", SSE, sse({"piece": "a"}), [sse({"text": ""}), *PINGS]),
        ("/generate", SSE, "data: a\n\n", PINGS),
        ("/generate", b"text/plain", "a", ["", " ", "\r\n", ": ping\n\n"]),
        ("/generate", b"", "some text", ["", " ", "\n"]),
    ],
)
def test_keep_alives_are_not_output_before_or_after_the_first_token(
    path, content_type, token, idle
):
    for filler in idle:
        counts = outputs_after_each(path, content_type, [filler, *[token] * 3, filler, token])
        assert counts == [0, 1, 2, 3, 3, 4], filler


def test_text_in_a_frame_that_is_not_the_dialects_is_not_output():
    status = sse({"status": "working", "text": "please wait"})
    assert outputs_after_each(CHAT, SSE, [TOKEN, status, status, status]) == [1, 1, 1, 1]


def test_bare_text_typed_as_a_stream_is_output_though_no_line_ends():
    assert outputs_after_each("/generate", SSE, ["Once", " ", "upon"]) == [1, 1, 2]


@pytest.mark.parametrize("delta", [{}, {"content": ""}, {"role": "assistant"}])
def test_a_keep_alives_placeholders_are_not_the_model_or_the_id(delta):
    filler = sse({"id": "none", "model": "placeholder", "choices": [{"index": 0, "delta": delta}]})
    answer = read(CHAT, SSE, [filler, *ANSWER[:2], filler, *ANSWER[2:]])
    assert (answer.model, answer.response_id) == ("tiny", "chatcmpl-1")
    assert read(CHAT, SSE, [filler, filler]).model is None


def test_a_model_that_only_the_last_frame_names_is_read():
    frames = [{"content": "a", "stop": False}, {"content": "", "stop": True, "model": "tiny"}]
    assert read("/completion", SSE, [sse(frame) for frame in frames]).model == "tiny"
