"""A request's body: nothing raises, and what is read is what a server would read."""

import itertools
import json
import random
from collections.abc import Iterator
from typing import NamedTuple

from fuzz.targets import take_header, with_header
from inferpulse.schema.text import clean_text
from inferpulse.server.admission.callers import tenant_name
from inferpulse.server.admission.request_policy import own_priority
from inferpulse.server.wire import request_body
from tests.wire.streams import BODIES

MAX_INPUT_BYTES = 4096
# The real limit is a MiB, which no input would reach.
request_body.MAX_REQUEST_BYTES = 96
_FIELDS = request_body.BodyFields(("metadata", "team"), for_admission=True, marks=True)


class Reading(NamedTuple):
    is_json_object: bool
    model: str | None
    stream: bool | None
    choices: int | None
    tenant: str | None
    priority: int | None
    max_tokens: int | None


def seeds() -> Iterator[bytes]:
    chat = {"model": "a/b", "stream": True, "messages": [{"role": "user", "content": "h\u00e9"}]}
    terms = {"n": 2, "priority": -1, "max_tokens": 9, "metadata": {"a": [1], "team": "chat"}}
    for body in (
        *(chat, terms, {**chat, **terms}, {"model": "x" * 200, "stream": False}),
        *(body for _, body, _ in BODIES.values()),
    ):
        yield with_header(json.dumps(body).encode())
    yield with_header(b'{"model":' + b"[" * 4000)


def check(data: bytes) -> None:
    header, body = take_header(data)
    rng = random.Random(header)
    cuts = sorted(rng.randint(0, len(body)) for _ in range(6))
    readings = [_read(body, []), _read(body, cuts), _read(body, cuts, peek=True)]
    try:
        wanted = _expected(json.loads(body.decode()))
    except (ValueError, RecursionError):
        return  # what is skipped is not checked: that is the server's to refuse
    assert readings == [wanted] * 3, f"read {readings}, and the json module reads {wanted}"


def _expected(document: object) -> Reading:
    """From what the json module read, with no use of our decoders."""
    fields = document if isinstance(document, dict) else {}
    stream, choices, metadata = map(fields.get, ("stream", "n", "metadata"))
    limits = [fields.get(name) for name in request_body._OUTPUT_LIMITS]
    if isinstance(sampling := fields.get("sampling_params"), dict):
        limits += sampling.get("max_new_tokens"), sampling.get("max_tokens")
    return Reading(
        fields is document,
        clean_text(fields.get("model")),
        stream if isinstance(stream, bool) else None,
        choices if type(choices) is int and choices > 0 else None,
        tenant_name(metadata.get("team")) if isinstance(metadata, dict) else None,
        own_priority(None, fields.get("priority"), "lower_first"),
        next((limit for limit in limits if type(limit) is int and 0 < limit < 2**48), None),
    )


def _read(body: bytes, cuts: list[int], peek: bool = False) -> Reading:
    reader = request_body.RequestBodyReader(_FIELDS, outlines=True)
    for start, end in itertools.pairwise([0, *cuts]):
        reader.feed(body[start:end], last=False)
        if peek:
            reader.catch_up()
            assert reader.model == clean_text(reader.model)
    reader.feed(body[cuts[-1] if cuts else 0 :], last=True)
    assert reader.done
    return Reading(
        reader.is_json_object,
        reader.model,
        reader.stream,
        reader.choices,
        tenant_name(reader.tenant),
        own_priority(None, reader.priority, "lower_first"),
        reader.max_tokens,
    )
