"""The two things that we read from a request's body: the model, and whether it asks to stream."""

import msgspec

from inferpulse.events.text import clean_text

MAX_REQUEST_BYTES = 1024 * 1024


class _Wanted(msgspec.Struct, gc=False):
    model: object = None
    stream: object = None


_decode = msgspec.json.Decoder(_Wanted).decode


def read_request(body: bytes) -> tuple[str | None, bool | None] | None:
    """`None` if the body is not a JSON object. Other fields are skipped, not built."""
    try:
        wanted = _decode(body)
    except (ValueError, RecursionError):
        return None
    return clean_text(wanted.model), wanted.stream if isinstance(wanted.stream, bool) else None


class RequestBodyReader:
    def __init__(self) -> None:
        self.model: str | None = None
        self.stream: bool | None = None
        self.is_json_object = self.done = False
        self._body = b""

    def feed(self, part: bytes, *, last: bool) -> None:
        self._body += part
        self.done = last or len(self._body) > MAX_REQUEST_BYTES
        if last and (asked := read_request(self._body)) is not None:
            (self.model, self.stream), self.is_json_object = asked, True
