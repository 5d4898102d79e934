"""A request's body: nothing raises, and what is read is what a server would read."""

import json
from collections.abc import Iterator

from fuzz.targets import take_header, with_header
from inferpulse.events.text import clean_text
from inferpulse.wire.request_body import read_request
from tests.wire.streams import BODIES

MAX_INPUT_BYTES = 4096


def seeds() -> Iterator[bytes]:
    chat = {"model": "a/b", "stream": True, "messages": [{"role": "user", "content": "h\u00e9"}]}
    for body in (chat, {"model": "x" * 200, "stream": False}, *(b for _, b, _ in BODIES.values())):
        yield with_header(json.dumps(body).encode())
    yield with_header(b'{"model":' + b"[" * 4000)


def check(data: bytes) -> None:
    _, body = take_header(data)
    if (asked := read_request(body)) is None:
        return
    try:
        # Only the two fields are decoded, so bad UTF-8 elsewhere is the server's to refuse.
        expected = json.loads(body.decode(errors="replace"), parse_int=float)
    except RecursionError:
        return
    stream = expected.get("stream")
    wanted = clean_text(expected.get("model")), stream if isinstance(stream, bool) else None
    assert asked == wanted, f"read {asked}, and the json module reads {wanted}"
