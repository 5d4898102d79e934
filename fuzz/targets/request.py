"""A request's body: nothing raises, and what is read is what a server would read."""

import itertools
import json
import random
from collections.abc import Iterator

from fuzz.targets import take_header, with_header
from inferpulse.events.text import clean_text
from inferpulse.wire import request_body
from tests.wire.streams import BODIES

MAX_INPUT_BYTES = 4096
# The real limit is a MiB, which no input would reach.
request_body.MAX_REQUEST_BYTES = 96


def seeds() -> Iterator[bytes]:
    chat = {"model": "a/b", "stream": True, "messages": [{"role": "user", "content": "h\u00e9"}]}
    for body in (chat, {"model": "x" * 200, "stream": False}, *(b for _, b, _ in BODIES.values())):
        yield with_header(json.dumps(body).encode())
    yield with_header(b'{"model":' + b"[" * 4000)


def check(data: bytes) -> None:
    header, body = take_header(data)
    rng = random.Random(header)
    cuts = sorted(rng.randint(0, len(body)) for _ in range(6))
    readings = [_read(body, []), _read(body, cuts), _read(body, cuts, peek=True)]
    try:
        expected = json.loads(body.decode())
    except (ValueError, RecursionError):
        return  # what is skipped is not checked: that is the server's to refuse
    fields = expected if isinstance(expected, dict) else {}
    stream = fields.get("stream")
    wanted = (
        fields is expected,
        clean_text(fields.get("model")),
        stream if isinstance(stream, bool) else None,
    )
    assert readings == [wanted] * 3, f"read {readings}, and the json module reads {wanted}"


def _read(body: bytes, cuts: list[int], peek: bool = False) -> tuple[bool, str | None, bool | None]:
    reader = request_body.RequestBodyReader()
    for start, end in itertools.pairwise([0, *cuts]):
        reader.feed(body[start:end], last=False)
        if peek:
            assert reader.model == clean_text(reader.model)
    reader.feed(body[cuts[-1] if cuts else 0 :], last=True)
    assert reader.done
    return reader.is_json_object, reader.model, reader.stream
