"""Token counts and finish reasons, as each provider spells them."""

import json

import pytest

from tests.support.frames import COMPLETION, DONE, STOP, TOKEN, chunk, sse, usage
from tests.wire.streams import CHAT, CLAUDE_OPENING, JSON, OLLAMA_END, RESPONSE, SSE, typed
from tests.wire.test_readers import read

USAGE = {"prompt_tokens": 7, "completion_tokens": 3}


def counts(answer):
    return answer.input_tokens, answer.output_tokens, answer.cached_tokens


def read_body(path, body):
    return read(path, JSON, [json.dumps(body)])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({**USAGE, "num_cached_tokens": 4}, (7, 3, 4)),
        ({**USAGE, "cached_tokens": 4}, (7, 3, 4)),
        ({**USAGE, "cached_tokens": 0}, (7, 3, 0)),
        ({**USAGE, "prompt_cache_hit_tokens": 4, "prompt_tokens_details": None}, (7, 3, 4)),
        ({**USAGE, "cached_tokens": 4, "prompt_tokens_details": {"cached_tokens": 0}}, (7, 3, 4)),
        ({"input_tokens": 7, "output_tokens": 3}, (7, 3, None)),
        ({**USAGE, "total_tokens": 10}, (7, 3, None)),
        ({**USAGE, "total_tokens": 25}, (7, 18, None)),
        ({**USAGE, "total_tokens": 30, "cache_read_input_tokens": 20}, (27, 3, 20)),
        ({"total_tokens": 10}, (None, None, None)),
        ({"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}, (None, None, None)),
        ({"prompt_tokens": 0, "completion_tokens": 0, "cached_tokens": 0}, (None, None, None)),
        ({"prompt_tokens": 7, "completion_tokens": 0}, (7, None, None)),
    ],
)
def test_usage_in_a_body_a_stream_and_groqs_extension(given, expected):
    assert counts(read_body(CHAT, {**COMPLETION, "usage": given})) == expected
    for last in ({"usage": given}, {"x_groq": {"usage": given}}):
        frames = [TOKEN, TOKEN, STOP, sse({"choices": [], **last}), DONE]
        assert counts(read(CHAT, SSE, frames)) == expected


def test_zero_is_believed_only_where_nothing_was_generated():
    assert counts(read(CHAT, SSE, [STOP, usage(7, 0), DONE])) == (7, 0, None)
    assert counts(read(CHAT, SSE, [usage(7, 0), TOKEN, STOP, DONE])) == (7, None, None)
    assert counts(read(CHAT, SSE, [TOKEN, STOP, usage(7, 3), usage(0, 0), DONE])) == (7, 3, None)


def test_usage_of_zeros_is_not_explained_as_no_tokens(serve):
    node = serve()
    timeline = node.ended(node.post(script=[*[TOKEN] * 10, STOP, usage(0, 0), DONE]))
    assert "generated 10 chunks" in timeline["explanation"]


def test_embeddings_with_only_a_total():
    body = {"object": "list", "data": [], "usage": {"total_tokens": 9}}
    assert counts(read_body("/v1/embeddings", body)) == (9, None, None)


def test_ollamas_cached_count():
    body = {"response": "a", **OLLAMA_END, "prompt_eval_cached_count": 4}
    assert counts(read_body("/api/generate", body)) == (7, 2, 4)


@pytest.mark.parametrize(
    ("revised", "expected"),
    [
        ({}, (7, 2, 4)),
        ({"input_tokens": 20}, (25, 2, 4)),
        ({"input_tokens": 1, "cache_read_input_tokens": 0}, (2, 2, 0)),
        ({"cache_read_input_tokens": 9}, (12, 2, 9)),
        ({"input_tokens": 0, "cache_read_input_tokens": 0}, (7, 2, 4)),
    ],
)
def test_anthropics_last_event_revises_the_input_count(revised, expected):
    last = typed("message_delta", delta={}, usage={**revised, "output_tokens": 2})
    assert counts(read("/v1/messages", SSE, [*CLAUDE_OPENING, last])) == expected


@pytest.mark.parametrize(
    ("word", "reason"),
    [("eos", "stop"), ("STOP", "stop"), ("model_length", "length"), ("new", "other")],
)
def test_finish_reasons(word, reason):
    assert read(CHAT, SSE, [TOKEN, chunk(word), DONE]).finish_reason == reason


@pytest.mark.parametrize(
    ("kinds", "reason"),
    [
        (["custom_tool_call"], "tool_calls"),
        (["reasoning", "shell_call"], "tool_calls"),
        (["local_shell_call"], "tool_calls"),
        (["apply_patch_call"], "tool_calls"),
        (["computer_call"], "tool_calls"),
        (["shell_call", "shell_call_output", "message"], "stop"),
        (["web_search_call", "message"], "stop"),
    ],
)
def test_a_response_that_ends_in_a_call_for_the_client(kinds, reason):
    output = [{"type": kind, "call_id": "call_1"} for kind in kinds]
    assert read_body("/v1/responses", {**RESPONSE, "output": output}).finish_reason == reason
