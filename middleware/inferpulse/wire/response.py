"""Reads one response into an `Answer`, in bounded memory, without touching its bytes."""

import re
from collections.abc import Iterable

import msgspec

from inferpulse.events.codes import Unparsed
from inferpulse.requests.answer import Answer
from inferpulse.wire.dialect import Dialect, Json, Problem, read_error
from inferpulse.wire.framing import MAX_FRAME_BYTES, Frame, Framer, SseFramer
from inferpulse.wire.routes import DIALECTS

MAX_BODY_BYTES = 1024 * 1024

_NDJSON_TYPES = (b"application/x-ndjson", b"application/ndjson", b"application/jsonl")
# Vectors and token lists: the bulk of a body, and nothing that we read.
_BULK_FIELDS = ("data", "embeddings", "embedding", "context")
_KEEP_ALIVES = ("ping", "keepalive")
_EVERYTHING = re.compile(b"")
_MAX_TEMPLATE_BYTES = 1024
_TEXT_VALUE = re.compile(rb'"(?:content|text|delta|reasoning|thinking)": ?"([^"\\]*)"')
# Short, and not able to end the string or the line that it stands in.
_is_plain_text = re.compile(rb'[^"\\\r\n]{1,256}').fullmatch
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class BodyReader:
    """A response that is one JSON document, or something that we cannot read."""

    __slots__ = ("_parts", "_size", "answer", "dialect", "recognised")
    streams = False

    def __init__(self, dialect: Dialect, answer: Answer) -> None:
        self.dialect = dialect
        self.answer = answer
        self.recognised = False
        self._parts: list[bytes] = []
        self._size = 0

    def error_frame(self, problem: Problem) -> bytes | None:
        """What to append to tell the client of a problem, if anything can be appended here."""
        return None

    def feed(self, chunk: bytes, now: float) -> bool:
        """Returns whether more has changed than the count of chunks."""
        self._size += len(chunk)
        self.answer.other_pieces += bool(chunk)
        if self._size > MAX_BODY_BYTES:
            self._parts.clear()
            self.mark_unparsed("too_large")
        elif chunk and self.answer.unparsed is None:
            self._parts.append(chunk)
        return False

    def close(self, now: float) -> None:
        body, self._parts = b"".join(self._parts), []
        if self.answer.unparsed is not None:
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
            if not self.recognised and self.answer.error is None:
                self.mark_unparsed("unknown_format")

    def mark_unparsed(self, why: Unparsed) -> None:
        self.answer.unparsed = self.answer.unparsed or why

    def _read(self, message: Json) -> bool:
        if not self.recognised:
            # The route is only a first guess: `/generate` and users' paths speak many dialects.
            found = next((d for d in (self.dialect, *DIALECTS) if d.recognises(message)), None)
            if found is not None:
                self.dialect, self.recognised = found, True
        if (error := message.get("error")) and isinstance(error, str | dict):
            read_error(error, self.answer)
        elif not self.recognised and "error" in (message.get("type"), message.get("object")):
            read_error(message, self.answer)
        return self.recognised and self.dialect.read(message, self.answer)


class StreamReader(BodyReader):
    """SSE or NDJSON. After the first output, only frames that the dialect finds notable are
    parsed; the fast paths in `feed` and the slow one in `_take` must agree on which those are."""

    __slots__ = ("_expected", "_framer", "_head", "_notable", "_tail")
    streams = True

    def __init__(self, dialect: Dialect, answer: Answer, framer: Framer) -> None:
        super().__init__(dialect, answer)
        self._expected = dialect
        self._framer = framer
        self._notable = dialect.notable.search
        self._head = self._tail = b""

    def error_frame(self, problem: Problem) -> bytes | None:
        if not self._framer.between_frames:
            return None
        if isinstance(self._framer, SseFramer):
            return self.dialect.error_event(problem)
        return msgspec.json.encode(self.dialect.error_body(problem)) + b"\n"

    def feed(self, chunk: bytes, now: float) -> bool:
        head, tail = self._head, self._tail
        if not (
            head
            and chunk.startswith(head)
            and chunk.endswith(tail)
            and _is_plain_text(chunk, len(head), len(chunk) - len(tail))
        ) and not self._is_ordinary(chunk):
            self._head = b""
            self._take_all(self._framer.feed(chunk), now)
            return True
        answer = self.answer  # `_count`, written out: this runs for every token
        if now - answer.last_chunk_at > answer.longest_gap_s:
            answer.longest_gap_s = now - answer.last_chunk_at
        answer.last_chunk_at = now
        answer.chunks += 1
        return False

    def close(self, now: float) -> None:
        self._take_all(self._framer.close(), now)
        answer = self.answer
        if answer.ended or answer.error is not None:
            return
        # An app's own format can resemble a dialect by chance, but hardly down to its output.
        if not self.recognised or (self.dialect is not self._expected and not answer.chunks):
            self.mark_unparsed("unknown_format")
        elif answer.finish_reason is None and answer.unparsed != "too_large":
            # A server may leave out the end marker, but not the finish reason as well. A frame
            # that was too large to read may have been either.
            answer.error = "stream_incomplete"

    def _is_ordinary(self, chunk: bytes) -> bool:
        """Whether it is one whole frame with nothing notable. Most of a stream's frames differ
        only in their text, so what surrounds that is kept, and then a comparison is enough."""
        framer = self._framer
        if not (
            self.answer.chunks
            and framer.between_frames
            and len(chunk) < MAX_FRAME_BYTES
            and framer.only_frame(chunk)
            and self._notable(chunk) is None
        ):
            return False
        wanted = not self._head and len(chunk) <= _MAX_TEMPLATE_BYTES
        if wanted and (text := _TEXT_VALUE.search(chunk)):
            self._head, self._tail = chunk[: text.start(1)], chunk[text.end(1) :]
        return True

    def _take_all(self, frames: Iterable[Frame], now: float) -> None:
        answer = self.answer
        for frame in frames:
            if not answer.ended and answer.error is None:
                self._take(frame, now)
        if answer.ended or answer.error is not None:
            self._notable = _EVERYTHING.search

    def _take(self, frame: Frame, now: float) -> None:
        data, answer = frame.data, self.answer
        if frame.too_large:
            answer.unparsed = "too_large"
            answer.other_pieces += 1
        elif frame.event == b"error":
            message = self._parse(data) or {}
            read_error(message.get("error") or message, answer)
        elif answer.chunks and data.startswith(b"{") and not self._is_notable(data):
            self._count(now)
        elif data.strip() == b"[DONE]":
            answer.ended = True
            if not self.recognised:
                self.mark_unparsed("unknown_format")
        elif (parsed := self._parse(data)) is None:
            self.mark_unparsed("malformed" if self.recognised else "unknown_format")
            answer.other_pieces += 1
        elif self._read(parsed):
            if answer.first_chunk_at is None:
                answer.first_chunk_at = answer.last_chunk_at = now
                self._notable = self.dialect.notable.search
            self._count(now)
        elif parsed.get("type") not in _KEEP_ALIVES:
            answer.other_pieces += 1

    def _is_notable(self, data: bytes) -> bool:
        """Leaving out its text, as `feed` does: a token such as `error` looks like a key."""
        if self._notable(data) is None:
            return False
        text = _TEXT_VALUE.search(data)
        return not text or self._notable(data[: text.start(1)] + data[text.end(1) :]) is not None

    def _count(self, now: float) -> None:
        answer = self.answer
        if now - answer.last_chunk_at > answer.longest_gap_s:
            answer.longest_gap_s = now - answer.last_chunk_at
        answer.last_chunk_at = now
        answer.chunks += 1

    @staticmethod
    def _parse(data: bytes) -> Json | None:
        try:
            message = msgspec.json.decode(data)
        except (ValueError, RecursionError):
            return None
        return message if isinstance(message, dict) else None


def open_reader(
    dialect: Dialect, answer: Answer, content_type: bytes, content_encoding: bytes
) -> BodyReader:
    media_type = content_type.partition(b";")[0].strip().lower()
    if content_encoding.strip().lower() not in (b"", b"identity"):
        answer.unparsed = "compressed"
    elif media_type == b"text/event-stream":
        return StreamReader(dialect, answer, SseFramer())
    elif media_type in _NDJSON_TYPES:
        return StreamReader(dialect, answer, Framer())
    elif media_type and not media_type.endswith(b"json"):
        answer.unparsed = "unknown_format"
    return BodyReader(dialect, answer)
