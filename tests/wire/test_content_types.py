"""A stream is known by its bytes when its content type does not say so."""

import json

import pytest

from tests.support.frames import ANSWER, COMPLETION
from tests.wire.streams import CHAT, JSON, NDJSON, SSE
from tests.wire.test_readers import read

LINES = [frame.removeprefix("data: ")[:-1] for frame in ANSWER[:-1]]


@pytest.mark.parametrize("content_type", [JSON, b"", NDJSON, SSE, b"application/jsonlines"])
@pytest.mark.parametrize("frames", [LINES, ANSWER], ids=["lines", "events"])
def test_either_framing_is_read_under_any_type(content_type, frames):
    for pieces in (frames, ["".join(frames)], list("".join(frames))):
        answer = read(CHAT, content_type, pieces)
        assert (answer.chunks, answer.output_tokens, answer.finish_reason) == (3, 3, "stop")
        assert answer.unparsed is answer.error is None


@pytest.mark.parametrize("indent", [None, 2])
def test_a_document_with_line_ends_is_not_a_stream(indent):
    answer = read(CHAT, JSON, ["\n", json.dumps(COMPLETION, indent=indent), "\n"])
    assert (answer.chunks, answer.output_tokens, answer.error) == (0, 3, None)


def test_lines_in_an_apps_own_format_are_not_malformed():
    answer = read("/invocations", JSON, ['{"output": 1}\n', '{"output": 2}\n'])
    assert (answer.unparsed, answer.error) == ("unknown_format", None)


@pytest.mark.parametrize("media_type", ["application/json", None])
def test_the_first_token_of_json_lines_is_seen_as_it_passes(serve, media_type):
    node = serve()
    response = node.stream(script=[*LINES[:2], {"gate": "go"}, *LINES[2:]], media_type=media_type)
    assert node.reached(response, "first_token_produced")["stream"] is True
    node.open_gate("go")
    timeline = node.ended(response)
    assert (timeline["outcome"], timeline["unparsed"], timeline["chunks"]) == ("completed", None, 3)


def test_a_document_sent_in_pieces_is_not_a_stream_though_one_was_asked_for(serve):
    node, pieces = serve(), [" ", json.dumps(COMPLETION)]
    timeline = node.ended(node.post(stream=True, script=pieces, media_type="application/json"))
    assert (timeline["outcome"], timeline["stream"]) == ("completed", False)
