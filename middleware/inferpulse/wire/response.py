"""Reads one response into an `Answer`, in bounded memory, without touching its bytes."""

import re
from collections.abc import Iterable

import msgspec

from inferpulse.events.codes import Unparsed
from inferpulse.requests.parsed_response import ParsedResponse
from inferpulse.wire.dialect import Dialect, Json, Problem, read_error
from inferpulse.wire.dialects import DIALECTS
from inferpulse.wire.framing import MAX_FRAME_BYTES, Frame, Framer, SseFramer

MAX_BODY_BYTES = 1024 * 1024

_NDJSON_TYPES = (b"application/x-ndjson", b"application/ndjson", b"application/jsonl")
# Vectors and token lists: the bulk of a body, and nothing that we read.
_BULK_FIELDS = ("data", "embeddings", "embedding", "context")
_KEEP_ALIVES = ("ping", "keepalive")
_MAX_TEMPLATE_BYTES = 1024
_MAX_TEXT_BYTES = 256
_TEXT_VALUE = re.compile(rb'"(?:content|text|delta|reasoning|thinking)": ?"([^"\\]*)"')
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class BodyReader:
    """A response that is one JSON document, or something that we cannot read."""

    __slots__ = ("_parts", "_size", "dialect", "recognised", "response")
    streams = False

    def __init__(self, dialect: Dialect, response: ParsedResponse) -> None:
        self.dialect = dialect
        self.response = response
        self.recognised = False
        self._parts: list[bytes] = []
        self._size = 0

    def error_frame(self, problem: Problem) -> bytes | None:
        """What to append to tell the client of a problem, if anything can be appended here."""
        return None

    def feed(self, chunk: bytes, now: float) -> bool:
        """Returns whether more has changed than the count of chunks."""
        self._size += len(chunk)
        self.response.other_frames += bool(chunk)
        if self._size > MAX_BODY_BYTES:
            self._parts.clear()
            self.mark_unparsed("too_large")
        elif chunk and self.response.unparsed is None:
            self._parts.append(bytes(chunk))
        return False

    def close(self, now: float) -> None:
        body, self._parts = b"".join(self._parts), []
        if self.response.unparsed is not None:
            return
        try:
            message = {
                name: None if name in _BULK_FIELDS else msgspec.json.decode(raw)
                for name, raw in _decode_fields(body).items()
            }
        except msgspec.ValidationError:
            self.mark_unparsed("unknown_format")
        except (ValueError, RecursionError):
            self.mark_unparsed("malformed")
        else:
            self._read(message)
            if not self.recognised and self.response.error is None:
                self.mark_unparsed("unknown_format")

    def mark_unparsed(self, why: Unparsed) -> None:
        self.response.unparsed = self.response.unparsed or why

    def _read(self, message: Json) -> bool:
        if not self.recognised:
            # The route is only a first guess: `/generate` and users' paths speak many dialects.
            for dialect in (self.dialect, *DIALECTS):
                if dialect.recognises(message):
                    self.dialect, self.recognised = dialect, True
                    break
        if (error := message.get("error")) and isinstance(error, str | dict):
            read_error(error, self.response)
        elif not self.recognised and "error" in (message.get("type"), message.get("object")):
            read_error(message, self.response)
        return self.recognised and self.dialect.read(message, self.response)


class StreamReader(BodyReader):
    """SSE or NDJSON. After the first output, only frames that the dialect finds notable are
    parsed; the comparison in `feed` must never pass one that `_is_ordinary` would not."""

    __slots__ = ("_expected", "_framer", "_head", "_notable", "_surround", "_tail")
    streams = True

    def __init__(self, dialect: Dialect, response: ParsedResponse, framer: Framer) -> None:
        super().__init__(dialect, response)
        self._expected = dialect
        self._framer = framer
        self._notable = dialect.notable.search
        # What stands before and after the text in an ordinary frame, and their joint length.
        self._head = self._tail = b""
        self._surround = -1

    def error_frame(self, problem: Problem) -> bytes | None:
        if not self._framer.between_frames:
            return None
        if isinstance(self._framer, SseFramer):
            return self.dialect.error_event(problem)
        return msgspec.json.encode(self.dialect.error_body(problem)) + b"\n"

    def feed(self, chunk: bytes, now: float) -> bool:
        try:
            text = chunk.removeprefix(self._head).removesuffix(self._tail)
        except AttributeError:  # a memoryview
            return self.feed(bytes(chunk), now)
        # Text with no quotation mark, LF or CR cannot end the string or the line that it is in.
        size = len(text)
        if (
            size + self._surround != len(chunk)
            or size > _MAX_TEXT_BYTES
            or 34 in text
            or 10 in text
            or 13 in text
        ):
            return self._feed_unusual(bytes(chunk), now)
        response = self.response  # `_count`, written out: this runs for every token
        if now - response.last_chunk_at > response.longest_gap_s:
            response.longest_gap_s = now - response.last_chunk_at
        response.last_chunk_at = now
        response.chunks += 1
        return False

    def close(self, now: float) -> None:
        self._take_all(self._framer.close(), now)
        response = self.response
        if response.ended or response.error is not None:
            return
        # An app's own format can resemble a dialect by chance, but hardly down to its output.
        if not self.recognised or (self.dialect is not self._expected and not response.chunks):
            self.mark_unparsed("unknown_format")
        elif response.finish_reason is None and response.unparsed != "too_large":
            # A server may leave out the end marker, but not the finish reason as well. A frame
            # that was too large to read may have been either.
            response.error = "stream_incomplete"

    def _feed_unusual(self, chunk: bytes, now: float) -> bool:
        """Most of a stream's frames differ only in their text, so what surrounds that is kept,
        and then a comparison is enough."""
        response = self.response
        data = self._framer.only_frame(chunk) if len(chunk) < MAX_FRAME_BYTES else None
        if data is None or response.ended or response.error is not None:
            self._take_all(self._framer.feed(chunk), now)
        elif self._is_ordinary(data):
            wanted = self._surround < 0 and len(chunk) <= _MAX_TEMPLATE_BYTES
            if wanted and (text := _TEXT_VALUE.search(data)):
                start = chunk.index(data) + text.start(1)
                self._head, self._tail = chunk[:start], chunk[start + len(text[1]) :]
                self._surround = len(chunk) - len(text[1])
            self._count(now)
            return False
        else:
            self._take_notable(data, now)
        self._surround = -1
        return True

    def _take_all(self, frames: Iterable[Frame], now: float) -> None:
        response = self.response
        for frame in frames:
            if not response.ended and response.error is None:
                self._take(frame, now)

    def _take(self, frame: Frame, now: float) -> None:
        data, response = frame.data, self.response
        if frame.too_large:
            response.unparsed = "too_large"
            response.other_frames += 1
        elif frame.event == b"error":
            message = self._parse(data) or {}
            read_error(message.get("error") or message, response)
        elif self._is_ordinary(data):
            self._count(now)
        else:
            self._take_notable(data, now)

    def _take_notable(self, data: bytes, now: float) -> None:
        response = self.response
        if data.strip() == b"[DONE]":
            response.ended = True
            if not self.recognised:
                self.mark_unparsed("unknown_format")
        elif (parsed := self._parse(data)) is None:
            self.mark_unparsed("malformed" if self.recognised else "unknown_format")
            response.other_frames += 1
        elif self._read(parsed):
            if response.first_chunk_at is None:
                response.first_chunk_at = response.last_chunk_at = now
                self._notable = self.dialect.notable.search
            self._count(now)
        elif parsed.get("type") not in _KEEP_ALIVES:
            response.other_frames += 1

    def _is_ordinary(self, data: bytes) -> bool:
        """Leaving out its text, as `feed` does: a token such as `error` looks like a key."""
        if not self.response.chunks or data[:1] != b"{":
            return False
        if self._notable(data) is None:
            return True
        text = _TEXT_VALUE.search(data)
        if text is None or not text[1]:
            return False
        return self._notable(data[: text.start(1)] + data[text.end(1) :]) is None

    def _count(self, now: float) -> None:
        response = self.response
        if now - response.last_chunk_at > response.longest_gap_s:
            response.longest_gap_s = now - response.last_chunk_at
        response.last_chunk_at = now
        response.chunks += 1

    @staticmethod
    def _parse(data: bytes) -> Json | None:
        try:
            message = msgspec.json.decode(data)
        except (ValueError, RecursionError):
            return None
        return message if isinstance(message, dict) else None


def open_reader(
    dialect: Dialect, response: ParsedResponse, content_type: bytes, content_encoding: bytes
) -> BodyReader:
    media_type = content_type.partition(b";")[0].strip().lower()
    if content_encoding.strip().lower() not in (b"", b"identity"):
        response.unparsed = "compressed"
    elif media_type == b"text/event-stream":
        return StreamReader(dialect, response, SseFramer())
    elif media_type in _NDJSON_TYPES:
        return StreamReader(dialect, response, Framer())
    elif media_type and not media_type.endswith(b"json"):
        response.unparsed = "unknown_format"
    return BodyReader(dialect, response)
