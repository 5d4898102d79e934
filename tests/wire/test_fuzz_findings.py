"""Streams that were read in one way when each chunk was a frame, and in another when not."""

import pytest

from tests.support.frames import TOKEN, sse
from tests.wire.streams import CHAT, CLAUDE_OPENING, LLAMA_TOKEN, SSE, typed
from tests.wire.test_readers import read


def read_both_ways(path, frames):
    by_frame = read(path, SSE, frames)
    assert by_frame == read(path, SSE, ["".join(frames)])
    return by_frame


def test_an_event_line_cannot_hide_the_last_frame_of_llama_cpp():
    last = 'event: "stop": false\n' + sse({"content": "", "stop": True, "tokens_predicted": 1})
    answer = read_both_ways("/completion", [LLAMA_TOKEN, last])
    assert (answer.ended, answer.output_tokens) == (True, 1)


@pytest.mark.parametrize("text", ["error", "ping", "message_\t"])
def test_text_that_looks_like_a_key_does_not_change_how_its_frame_is_read(text):
    other = typed("content_block_delta", delta={"text": "a"})
    frames = [*CLAUDE_OPENING, typed("ping"), other, other.replace('"a"', f'"{text}"')]
    answer = read_both_ways("/v1/messages", frames)
    assert (answer.chunks, answer.unparsed) == (4, None)


def test_an_error_beside_such_text_is_still_seen():
    failure = sse({"choices": [{"delta": {"content": "error"}}], "error": {"code": 500}})
    assert read_both_ways(CHAT, [TOKEN, TOKEN, failure]).error_code == 500
