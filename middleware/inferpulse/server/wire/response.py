"""Chooses a response's reader from its headers."""

from inferpulse.server.wire.body import BodyReader
from inferpulse.server.wire.compressed import ENCODINGS, CompressedReader
from inferpulse.server.wire.dialect import Dialect
from inferpulse.server.wire.framing import SseFramer
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.reader import ResponseReader
from inferpulse.server.wire.stream import StreamReader
from inferpulse.server.wire.text import TextReader

_JSON_LINES_TYPES = (b"ndjson", b"jsonl", b"jsonlines", b"json-lines")


def open_reader(
    dialect: Dialect,
    response: ParsedResponse,
    content_type: bytes,
    content_encoding: bytes,
    status: int = 200,
    *,
    sized: bool = True,
) -> ResponseReader:
    """`sized` says that it has a Content-Length, and so is no stream of text."""
    encoding = content_encoding.strip().lower()
    if encoding in ENCODINGS:
        plain = open_reader(dialect, response, content_type, b"", status, sized=sized)
        return CompressedReader(plain)
    media_type = content_type.partition(b";")[0].strip().lower()
    needs_answer = dialect.needs_answer and status == 200
    may_be_text = not sized and 200 <= status < 300
    reader_class = ResponseReader
    if encoding not in (b"", b"identity"):
        response.unparsed = "compressed"
    elif media_type == b"text/event-stream":
        return StreamReader(dialect, response, needs_answer, SseFramer())
    elif media_type.endswith(_JSON_LINES_TYPES):
        return StreamReader(dialect, response, needs_answer, SseFramer(json_lines=True))
    elif not media_type or media_type.endswith(b"json"):
        return BodyReader(dialect, response, needs_answer, status, bool(media_type), may_be_text)
    else:
        response.unparsed = "unknown_format"
        if may_be_text and media_type.startswith(b"text/"):
            reader_class = TextReader
    # On a generic name such as `/generate`, an empty text is an answer.
    return reader_class(dialect, response, needs_answer and bool(dialect.paths))
