"""A body that the proxy tags for vLLM's Rust front end means what it did, but for the tag."""

import json
from collections.abc import Iterator

from fuzz.targets import take_header, with_header
from inferpulse.engines.detached.events import remove_tag, tag_for
from inferpulse_app.engines.vllm.rust import add_tag

MAX_INPUT_BYTES = 1024
_RUN = "0123456789abcdef"
_, _edit = add_tag(tag_for(_RUN, "ours"), [])


def seeds() -> Iterator[bytes]:
    yield with_header(b'{"prompt": "h\\u00e9", "n": 1e2, "session_id": "a.b", "x": [{"y": null}]}')
    yield with_header(b'{"\\u0073ession_id": "\\ud83d\\ude00", "session_id": ""}')
    yield with_header(b'{"messages": [{"session_id": "inner"}]}')


def check(data: bytes) -> None:
    body = take_header(data)[1]
    if (edited := _edit(body)) == body:
        return
    # A value that is not UTF-8 is passed on as it is, for the front end to refuse.
    before, after = (json.loads(one.decode(errors="replace")) for one in (body, edited))
    assert remove_tag(_RUN, after.pop("session_id")) == ("ours", before.pop("session_id"))
    assert after == before
