"""A response, in any dialect: nothing raises, little is held, and the way that it is split
does not change the result."""

import gc
import itertools
import json
import random
import re
import sys
from collections.abc import Iterator

import msgspec

from fuzz.targets import take_header, with_header
from inferpulse.schema.text import clean_text
from inferpulse.server.wire.dialect import Dialect, Problem
from inferpulse.server.wire.dialects import DIALECTS
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.response import open_reader
from inferpulse.server.wire.routes import RouteTable
from tests.support.frames import TOKEN, sse
from tests.support.sending import send_through
from tests.wire.streams import CASES, JSON, NDJSON, SSE

MAX_INPUT_BYTES = 8192
CONTENT_TYPES = (SSE, NDJSON, JSON, b"text/plain", b"")
# The real limits are a MiB, which no input would reach.
LIMIT_BYTES = 1536
# An unfinished line or its outline, a string in it, an unfinished frame, and what is kept of an
# ordinary one.
MAX_HELD_BYTES = 4 * LIMIT_BYTES
_PROBLEM = Problem(504, "request_timeout", "Too slow.")

for _name, _module in list(sys.modules.items()):
    for _limit in ("MAX_FRAME_BYTES", "MAX_BODY_BYTES", "MAX_OUTLINE_BYTES"):
        if _name.startswith("inferpulse.server.wire.") and hasattr(_module, _limit):
            setattr(_module, _limit, LIMIT_BYTES)


def seeds() -> Iterator[bytes]:
    for path, content_type, pieces, _ in CASES.values():
        route = RouteTable([]).match(path)
        assert route is not None
        choices = DIALECTS.index(route.dialect), CONTENT_TYPES.index(content_type)
        # Twice each, since a frame that is like the one before has a path of its own.
        for times in (1, 2):
            yield with_header("".join(piece * times for piece in pieces).encode(), *choices)
    bulk = {"choices": [{"delta": {"content": "x" * 2000}, "logprobs": [[0.5, "]"]] * 50}]}
    for kind, framed in enumerate((sse(bulk), json.dumps(bulk) + "\n", json.dumps(bulk))):
        yield with_header(framed.encode(), 0, kind)
    for kind, piece in itertools.product(range(3), (b"x", b"data: " + b"x" * 200 + b"\n")):
        yield with_header(TOKEN.encode() + piece * (7000 // len(piece)), 0, kind)


def check(data: bytes) -> None:
    header, body = take_header(data)
    dialect = DIALECTS[header[0] % len(DIALECTS)]
    content_type = CONTENT_TYPES[header[1] % len(CONTENT_TYPES)]
    whole = answer, _ = _read(dialect, content_type, [body])
    assert msgspec.convert(msgspec.to_builtins(answer), ParsedResponse) == answer
    for text in (answer.response_id, answer.model):
        assert text == clean_text(text), text
    for cuts in _split_points(body, random.Random(header[2:])):
        pieces = [body[start:end] for start, end in itertools.pairwise([0, *cuts, len(body)])]
        split = _read(dialect, content_type, pieces)
        assert split == whole, f"whole: {whole}\nsplit: {split}\nas: {pieces}"


def _split_points(body: bytes, rng: random.Random) -> Iterator[list[int]]:
    frames = [found.end() for found in re.finditer(rb"\n\n|\r\n\r\n|\r\r", body)]
    lines = [found.end() for found in re.finditer(rb"[\r\n]", body)]
    anywhere = [rng.randint(0, len(body)) for _ in range(8)]
    start = rng.randint(0, len(body))
    yield frames
    yield lines
    yield sorted(frames + anywhere[:2] + rng.sample(lines, len(lines) // 4))
    yield sorted([*anywhere, *range(start, min(start + 16, len(body)))])


def _read(
    dialect: Dialect, content_type: bytes, pieces: list[bytes]
) -> tuple[ParsedResponse, bytes | None]:
    """The answer, and what a cut-off would append to the stream."""
    answer = ParsedResponse()
    reader = open_reader(dialect, answer, content_type, b"")
    send_through(reader, pieces)
    assert (held := _bytes_held(reader)) <= MAX_HELD_BYTES, f"{held} bytes are held"
    error_frame = reader.error_frame(_PROBLEM)
    reader.close(0.0)
    answer.other_frames = 0  # a sign of life, not a result
    return answer, error_frame


def _bytes_held(holder: object) -> int:
    """By whatever the reader refers to, so that this need not know how it is built."""
    if isinstance(holder, bytes | bytearray | memoryview):
        return len(holder)
    is_ours = type(holder).__module__.startswith("inferpulse.")
    if is_ours or isinstance(holder, list | tuple | dict):
        return sum(map(_bytes_held, gc.get_referents(holder)))
    return 0
