"""SGLang's own API. The shapes are those of SGLang 1.0.1, and tests/sglang reads it live."""

import json

import pytest

from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.request_body import BodyFields, RequestBodyReader
from inferpulse.server.wire.response import open_reader
from inferpulse.server.wire.routes import RouteTable
from tests.support.frames import DONE, sse
from tests.wire.streams import JSON, SSE

LENGTH = {"type": "length", "length": 3}


def answer(text, tokens, finish=None, **extra):
    counts = {"prompt_tokens": 7, "completion_tokens": tokens, "cached_tokens": 4}
    return {"text": text, "meta_info": {"id": "r1", "finish_reason": finish, **counts}, **extra}


def read(content_type, *pieces, path="/generate"):
    response = ParsedResponse()
    reader = open_reader(RouteTable([]).match(path).dialect, response, content_type, b"")
    for piece in pieces:
        reader.feed((piece if isinstance(piece, str) else json.dumps(piece)).encode(), 0.0)
    reader.close(0.0)
    return response


def counts(response):
    return response.input_tokens, response.output_tokens, response.cached_tokens


def test_cumulative_frames_are_one_chunk_each_and_the_last_has_the_counts():
    frames = [answer("a" * n, n, LENGTH if n == 5 else None) for n in range(1, 6)]
    response = read(SSE, *map(sse, frames), DONE)
    assert (response.chunks, counts(response)) == (5, (7, 5, 4))
    assert (response.finish_reason, response.error, response.response_id) == ("length", None, "r1")


@pytest.mark.parametrize("last", [[], [DONE]])
def test_a_stream_with_no_finish_reason_is_incomplete_and_has_no_count(last):
    response = read(SSE, sse(answer("a", 1)), sse(answer("ab", 2)), *last)
    assert (response.error, response.output_tokens) == ("stream_incomplete", None)


@pytest.mark.parametrize(
    ("status", "fault"), [(None, "unknown"), (400, "caller"), (500, "node"), (503, "overload")]
)
def test_an_abort_is_a_failure_whose_status_says_whose(status, fault):
    abort = {"type": "abort", "message": "secret", "status_code": status, "err_type": None}
    for response in (
        read(SSE, sse(answer("a", 1)), sse(answer("a", 1, abort)), DONE),
        read(JSON, answer("a", 1, abort)),
        read(JSON, [answer("a", 1, LENGTH), answer("a", 1, abort), answer("a", 1, LENGTH)]),
    ):
        assert (response.error, response.fault) == ("engine_abort", fault)
        assert "secret" not in repr(response)


def test_a_stop_string_is_told_from_a_token_and_is_not_kept():
    by_text = read(JSON, answer("a", 1, {"type": "stop", "matched": "secret"}))
    by_token = read(JSON, answer("a", 1, {"type": "stop", "matched": 2}))
    assert (by_text.stop_condition, by_token.stop_condition) == ("stop_string", None)
    assert by_text.finish_reason == by_token.finish_reason == "stop"
    assert "secret" not in repr(by_text)


def test_a_batch_adds_up_its_output_and_every_answer_must_end():
    first, second = answer("ab", 2, LENGTH, index=0), answer("abc", 3, LENGTH, index=1)
    opening = [sse(answer("a", 1, index=index)) for index in (0, 1)]
    for response in (
        read(SSE, *opening, sse(first), sse(second), DONE),
        read(JSON, [first, second]),
    ):
        assert (counts(response), response.error, response.unparsed) == (
            (None, 5, None),
            None,
            None,
        )
    assert read(SSE, *opening, sse(first), DONE).error == "stream_incomplete"


def test_embeddings_count_every_prompt():
    one = {"embedding": [0.5] * 900, "meta_info": {"prompt_tokens": 7, "finish_reason": LENGTH}}
    assert read(JSON, one, path="/encode").input_tokens == 7
    several = read(JSON, [one, one], path="/encode")
    assert (several.input_tokens, several.error, several.finish_reason) == (14, None, None)


def test_a_list_of_something_else_stays_unread():
    assert read(JSON, [{"label": "a", "meta_info": {}}]).unparsed == "unknown_format"


def test_admission_finds_the_limit_among_the_sampling_parameters():
    body = RequestBodyReader(BodyFields(for_admission=True))
    body.feed(b'{"text": "Hi", "sampling_params": {"max_new_tokens": 12}}', last=True)
    assert body.max_tokens == 12
