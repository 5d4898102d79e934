import dataclasses
import gzip
import itertools
import zlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferpulse.server.wire.compressed import MAX_INFLATED_BYTES
from inferpulse.server.wire.framing import MAX_FRAME_BYTES
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.response import StreamReader, open_reader
from inferpulse.server.wire.routes import RouteTable
from tests.support.frames import DONE, STOP, TOKEN, sse
from tests.support.memory import peak_memory
from tests.support.sending import send_through
from tests.wire.streams import CASES, CHAT, JSON, NDJSON, SSE, STREAMS


def read(path, content_type, pieces, encoding=b""):
    answer = ParsedResponse()
    reader = open_reader(RouteTable([]).match(path).dialect, answer, content_type, encoding)
    send_through(reader, (piece.encode() if isinstance(piece, str) else piece for piece in pieces))
    reader.close(0.0)
    answer.other_frames = 0  # a sign of life, not a result
    return answer


def split(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


@pytest.mark.parametrize("name", CASES)
def test_each_dialect_is_read_and_none_of_its_text_is_kept(name):
    path, content_type, pieces, facts = CASES[name]
    found = dataclasses.asdict(read(path, content_type, pieces))
    expected = {"error": None, "unparsed": None, **facts}
    assert {field: found[field] for field in expected} == expected
    assert "secret" not in repr(found)


@settings(max_examples=600)
@given(
    name=st.sampled_from(sorted(CASES)),
    line_end=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    cuts=st.lists(st.integers(0, 5000), max_size=30),
)
def test_any_split_and_any_line_ending_give_the_same_result(name, line_end, cuts):
    path, content_type, pieces, _ = CASES[name]
    if content_type == NDJSON and line_end == b"\r":
        line_end = b"\r\n"
    data = "".join(pieces).encode().replace(b"\n", line_end)
    assert read(path, content_type, split(data, cuts)) == read(path, content_type, pieces)


FRAGMENTS = sorted({piece.encode() for _, _, pieces, _ in STREAMS.values() for piece in pieces})
NOISE = [b"\n", b"\r", b"\n\n", b"data: {", b"event: error\n", b"event: x\n", b":", b"}", b"\xff"]


@settings(max_examples=600)
@given(
    route=st.sampled_from(sorted({(path, kind) for path, kind, _, _ in STREAMS.values()})),
    pieces=st.lists(st.sampled_from(FRAGMENTS) | st.sampled_from(NOISE), max_size=12),
    cuts=st.lists(st.integers(0, 5000), max_size=10),
)
def test_a_jumble_of_frames_and_noise_is_read_the_same_however_it_is_split(route, pieces, cuts):
    assert read(*route, split(b"".join(pieces), cuts)) == read(*route, pieces)


@settings(max_examples=300)
@given(
    texts=st.lists(
        st.sampled_from(
            [b"a", b"", b"error", b"\\", b'"', b"\n\ndata: [DONE]\n\n", b'","error":"x', b"\r"]
        ),
        max_size=6,
    )
)
def test_frames_that_differ_only_in_their_text_are_read_as_if_each_were_split(texts):
    frames = [TOKEN.encode().replace(b"word", text) for text in (b"a", b"b", *texts)]
    halves = [part for frame in frames for part in (frame[:9], frame[9:])]
    assert read(CHAT, SSE, frames) == read(CHAT, SSE, halves)


KEYS = st.sampled_from(
    [
        *("choices", "delta", "usage", "error", "type", "response", "message", "details", "token"),
        *("stop", "done", "timings", "status", "finish_reason", "stop_reason", "object", "output"),
        *("content", "id", "model", "code"),
    ]
)
WORDS = st.sampled_from(["stop", "error", "message", "message_delta", "response.completed"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 600) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=300)
@given(name=st.sampled_from(sorted(STREAMS)), message=st.dictionaries(KEYS, VALUES, max_size=5))
def test_json_of_any_shape_gives_a_well_typed_answer(name, message):
    path, content_type, pieces, _ = STREAMS[name]
    odd = sse(message) if content_type == SSE else sse(message).removeprefix("data: ")
    answer = read(path, content_type, [pieces[0], odd])
    assert msgspec.convert(msgspec.to_builtins(answer), ParsedResponse) == answer


@pytest.mark.parametrize(
    "name", ["chat", "responses", "anthropic", "ollama chat", "llama.cpp", "tgi"]
)
def test_an_ordinary_chunk_after_the_first_token_is_not_parsed(name, monkeypatch):
    path, content_type, pieces, _ = STREAMS[name]
    first = next(n for n in range(9) if read(path, content_type, pieces[: n + 1]).chunks)
    parsed, parse = [], StreamReader._parse
    monkeypatch.setattr(
        StreamReader, "_parse", staticmethod(lambda d: parsed.append(d) or parse(d))
    )
    answer = read(path, content_type, pieces[:first] + [pieces[first]] * 500)
    assert answer.chunks == 500
    assert len(parsed) <= first + 1


def test_a_chunk_that_hides_a_second_frame_behind_other_line_endings_is_two_frames():
    assert read(CHAT, SSE, [TOKEN, TOKEN.replace("\n", "\r") + TOKEN]).chunks == 3


def test_an_oversize_frame_that_is_not_json_is_skipped_and_reading_goes_on():
    data = (TOKEN + f"data: {'x' * MAX_FRAME_BYTES}\n\n" + TOKEN + STOP + DONE).encode()
    whole = read(CHAT, SSE, [data])
    assert (whole.unparsed, whole.chunks, whole.finish_reason) == ("too_large", 2, "stop")
    assert read(CHAT, SSE, split(data, range(0, len(data), 65536))) == whole


@pytest.mark.parametrize(
    ("content_type", "piece"),
    [(SSE, TOKEN * 50), (SSE, "x" * 5000), (SSE, "data: x\n" * 500), (JSON, "1, " * 2000)],
    ids=["tokens", "one endless line", "one endless frame", "one endless body"],
)
def test_memory_does_not_grow_with_the_length_of_a_response(content_type, piece):
    def peak(repeats):
        return peak_memory(lambda: read(CHAT, content_type, (piece for _ in range(repeats))))

    assert peak(1200) < peak(400) * 1.1 + 4096


@pytest.mark.parametrize(
    ("path", "operation"),
    [
        ("/v1/chat/completions/", "chat"),
        ("/llm/a/v1/embeddings", "embeddings"),
        ("/generate", "text_completion"),
        ("/models/7/predict", "other"),
        ("/models/7/8/predict", None),
        ("/reports/generate", None),
        ("/v1/messages/count_tokens", None),
        ("/xv1/completions", None),
    ],
)
def test_which_paths_are_inference_routes(path, operation):
    route = RouteTable(["/models/{id}/predict"]).match(path)
    assert (route and route.operation) == operation


@settings(max_examples=200)
@given(
    name=st.sampled_from(sorted(CASES)),
    encoding=st.sampled_from([b"gzip", b"X-Gzip", b"deflate"]),
    cuts=st.lists(st.integers(0, 5000), max_size=10),
)
def test_a_compressed_answer_gives_the_same_result_however_it_is_split(name, encoding, cuts):
    path, content_type, pieces, _ = CASES[name]
    data = b"".join(piece.encode() if isinstance(piece, str) else piece for piece in pieces)
    packed = zlib.compress(data) if encoding == b"deflate" else gzip.compress(data, mtime=0)
    assert read(path, content_type, split(packed, cuts), encoding) == read(
        path, content_type, [data]
    )


def test_a_gzip_member_for_each_frame_and_a_stream_that_inflates_to_many_slices():
    members = [gzip.compress(part.encode()) for part in (TOKEN * 9000, TOKEN, STOP, DONE)]
    answer = read(CHAT, SSE, [b"".join(members)], b"gzip")
    assert (answer.chunks, answer.finish_reason, answer.unparsed) == (9001, "stop", None)


def test_bad_gzip_and_a_bomb_are_unparsed_and_the_bomb_is_never_whole_in_memory():
    assert read(CHAT, JSON, [b"not gzip"], b"gzip").unparsed == "compressed"
    bomb = gzip.compress(b'{"a": "') + gzip.compress(b"a" * 2**20) * (MAX_INFLATED_BYTES >> 19)
    answer = read(CHAT, JSON, [bomb], b"gzip")
    assert (answer.unparsed, answer.error) == ("too_large", None)
    assert peak_memory(lambda: read(CHAT, JSON, [bomb], b"gzip")) < 8 * 2**20
