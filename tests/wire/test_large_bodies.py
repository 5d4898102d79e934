"""Bodies and frames of any size are read, from an outline of bounded size."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import inferpulse
from inferpulse.server.wire.body import MAX_OUTLINE_BYTES
from inferpulse.server.wire.reader import SLICE_BYTES
from inferpulse.server.wire.request_body import MAX_FIELDS_BYTES, RequestBodyReader
from inferpulse.server.wire.skimmer import Skimmer
from inferpulse.testing import capture_events
from tests.support.frames import COMPLETION
from tests.support.memory import peak_memory
from tests.wire.streams import CHAT, JSON, NDJSON, RESPONSE, RESPONSES_OPENING, SSE, lines, typed
from tests.wire.test_readers import read, split

MIB = 1024 * 1024
TRICKY = 'a "model": \\ ]} [{ \u00e9\U0001f600\n'
EMBEDDINGS = {
    "object": "list",
    "data": [{"embedding": [-0.0123456789] * 1536, "usage": {"prompt_tokens": 1}}] * 100,
    "model": "embedder",
    "usage": {"prompt_tokens": 900},
}


def in_parts(data, size=65536):
    return [data[start : start + size] for start in range(0, len(data), size)]


def read_request(parts):
    reader = RequestBodyReader()
    for part in parts[:-1]:
        reader.feed(part, last=False)
    reader.feed(parts[-1], last=True)
    assert reader.done
    return reader.is_json_object, reader.model, reader.stream, reader.choices


def outline_of(value, depth):
    if not isinstance(value, dict | list) or not value:
        return value
    if isinstance(value, list):
        return [0]
    return {key: outline_of(item, depth - 1) for key, item in value.items()} if depth else {"": 0}


TEXTS = st.text('"\\[]{},a \u00e9', max_size=8)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(TEXTS, inner, max_size=3)
        | inner.map(lambda item: [item] * 9)
    ),
    max_leaves=10,
)


@settings(max_examples=200, deadline=None)
@given(
    document=st.dictionaries(TEXTS, VALUES, max_size=4),
    cuts=st.lists(st.integers(0, 9999), max_size=12),
    indent=st.sampled_from([None, 1]),
)
def test_an_outline_is_the_document_without_its_bulk(document, cuts, indent):
    skimmer = Skimmer(MIB, max_depth=2)
    for part in split(json.dumps(document, indent=indent).encode(), cuts):
        skimmer.feed(part)
    assert skimmer.complete
    assert json.loads(skimmer.outline) == outline_of(document, 2)


@pytest.mark.parametrize("ensure_ascii", [True, False])
@pytest.mark.parametrize("offset", range(12))
def test_a_long_string_is_cut_between_characters(offset, ensure_ascii):
    text = "a" * offset + "\U0001f600\\" * 900
    skimmer = Skimmer(MIB, max_depth=1)
    skimmer.feed(json.dumps({"model": text}, ensure_ascii=ensure_ascii).encode())
    kept = json.loads(skimmer.outline.decode())["model"]
    assert text.startswith(kept)
    assert 128 <= len(kept) < len(text)


def logprobs_body():
    logprobs = {"content": [{"token": TRICKY, "top_logprobs": [{"bytes": [1]}]}] * 9000}
    choice = {"message": {"content": TRICKY * 9000}, "logprobs": logprobs, "finish_reason": "stop"}
    return json.dumps({**COMPLETION, "choices": [choice] * 2})


def large_last_event():
    output = [{"type": "image_generation_call", "result": "A" * 2 * MIB}]
    last = typed("response.completed", response={**RESPONSE, "model": "tiny", "output": output})
    return "".join(RESPONSES_OPENING) + last


def large_last_line():
    last = {"model": "tiny", "response": "", "context": [1234] * 300_000, "done": True}
    return lines({**last, "prompt_eval_count": 7})[0]


@pytest.mark.parametrize(
    ("path", "content_type", "make", "input_tokens"),
    [
        ("/v1/embeddings", JSON, lambda: json.dumps(EMBEDDINGS), 900),
        (CHAT, JSON, logprobs_body, 7),
        ("/v1/responses", SSE, large_last_event, 7),
        ("/api/generate", NDJSON, large_last_line, 7),
    ],
    ids=["embeddings", "logprobs", "a large event", "a large line"],
)
def test_a_large_answer_is_read_and_one_that_is_cut_fails(path, content_type, make, input_tokens):
    data = make().encode()
    assert len(data) > MIB
    for pieces in ([data], in_parts(data)):
        answer = read(path, content_type, pieces)
        assert (answer.input_tokens, answer.error, answer.unparsed) == (input_tokens, None, None)
    assert read(path, content_type, [data[:-100]]).error == "stream_incomplete"


def test_an_answer_whose_outline_is_too_large_says_so():
    fields = {f"{number:060}": 0 for number in range(MAX_OUTLINE_BYTES // 60)}
    answer = read(CHAT, JSON, [json.dumps({**fields, **COMPLETION})])
    assert (answer.unparsed, answer.error, answer.input_tokens) == ("too_large", None, None)


def test_the_loop_runs_while_a_large_body_is_read_and_the_body_is_sent_as_it_was():
    sent, turns = [], []
    message = {"type": "http.response.body", "body": json.dumps(EMBEDDINGS).encode()}

    def count_turn():
        turns.append(len(sent))
        asyncio.get_running_loop().call_soon(count_turn)

    async def app(scope, receive, send):
        if scope["method"] == "POST":
            count_turn()
            await send({"type": "http.response.start", "status": 200})
            await send(message)

    async def send(sending):
        sent.append(sending)

    wrapped = inferpulse.Middleware(app)
    scope = {"type": "http", "method": "POST", "path": "/v1/embeddings", "headers": []}
    with capture_events(wrapped.pulse) as events:
        asyncio.run(wrapped(scope, asyncio.Event().wait, send))
    assert sent[1] is message
    assert turns.count(1) >= len(message["body"]) // SLICE_BYTES
    assert events.of("request_completed", input_tokens=900, model="embedder")


@pytest.mark.parametrize("size", [0, 2 * MIB])
@pytest.mark.parametrize("fields_first", [True, False])
def test_a_requests_fields_are_read_wherever_they_stand(size, fields_first):
    fields = {"model": "m", "stream": True, "n": 2}
    bulk = {"messages": [{"model": "no", "content": TRICKY * (size // 40)}], "image": "A" * size}
    data = json.dumps(fields | bulk if fields_first else bulk | fields).encode()
    for parts in ([data], [data, b""], in_parts(data), in_parts(data, 4099)):
        assert read_request(parts) == (True, "m", True, 2)


def test_a_requests_fields_can_be_read_while_it_arrives():
    reader = RequestBodyReader()
    reader.feed(b'{"stream": true, "model": "hal', last=False)
    reader.catch_up()
    assert (reader.stream, reader.model, reader.done) == (True, None, False)
    reader.feed(b'f", "image": "AAAA', last=False)
    reader.catch_up()
    assert (reader.is_json_object, reader.model, reader.done) == (True, "half", False)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"[1]",
        b'{"model": "m"',
        b'{"model": "m"} x',
        b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\n{"model": "m"}' + b"\xff" * MIB,
    ],
    ids=["empty", "an array", "cut", "with a trailer", "multipart"],
)
def test_a_request_that_is_no_json_object_gives_nothing(data):
    assert read_request([*in_parts(data), b""]) == (False, None, None, None)


def test_fields_past_the_limit_of_a_large_request_are_not_read():
    many = {str(number): "x" * 99 for number in range(MAX_FIELDS_BYTES // 99)}
    data = json.dumps({"model": "m", "image": "A" * MIB, **many, "stream": True}).encode()
    assert read_request(in_parts(data)) == (True, "m", None, None)


def test_memory_does_not_grow_with_the_length_of_a_request():
    def peak(repeats):
        parts = [b'{"input": ["', *[b"A" * 65536] * repeats, b'"], "model": "m"}']
        assert read_request(parts)[1] == "m"
        return peak_memory(lambda: read_request(parts))

    assert peak(320) < peak(32) * 1.1
