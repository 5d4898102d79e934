"""Reads a response that is typed as JSON, or not typed: a document, a stream, or plain text."""

import re

from inferpulse.schema.fault import classify_error
from inferpulse.server.wire.decoding import (
    BOM,
    decode_body,
    decode_list,
    decode_object,
    is_json,
    response_skimmer,
)
from inferpulse.server.wire.dialect import Dialect, Json, Problem
from inferpulse.server.wire.dialects import DIALECTS
from inferpulse.server.wire.framing import SseFramer
from inferpulse.server.wire.keep_alive import is_keep_alive_message, is_keep_alive_text
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.reader import MAX_CHUNK_BYTES, NO_TEMPLATE, ResponseReader
from inferpulse.server.wire.skimmer import Skimmer
from inferpulse.server.wire.stream import StreamReader
from inferpulse.server.wire.text import TextReader
from inferpulse.server.wire.whole import fail_unfinished, is_whole

# A body up to this size is held and decoded at once. Of a larger one, only an outline is kept.
MAX_BODY_BYTES = 1024 * 1024
MAX_OUTLINE_BYTES = 4 * 1024 * 1024

_SSE_STARTS = (b"data:", b"event:", b": ", b":\n", b":\r", b":ping", b":keep")
_LONGEST_START = 6
# `null` is what FastAPI sends for a handler that returns nothing.
_NO_ANSWERS = (b"", b"null")
_find_non_blank = re.compile(rb"\S").search


class BodyReader(ResponseReader):
    __slots__ = (
        "_early_chunks",
        "_first_line",
        "_held",
        "_is_document",
        "_searched",
        "_skimmer",
        "_status",
        "_stream",
        "_typed",
    )

    def __init__(
        self,
        dialect: Dialect,
        response: ParsedResponse,
        needs_answer: bool,
        status: int,
        typed: bool,
        may_be_text: bool = False,
    ) -> None:
        ResponseReader.__init__(self, dialect, response, needs_answer)
        self._status = status
        self._typed = typed
        self._held = bytearray()
        self._is_document = False
        # How much of what is held has been searched for a second line.
        self._searched = 0
        self._first_line: Json | None = None
        self._skimmer: Skimmer | None = None
        self._stream: ResponseReader | None = None
        # While it may turn out to be plain text: the times of its chunks so far.
        self._early_chunks: list[float] | None = [] if may_be_text and not typed else None

    @property
    def streams(self) -> bool | None:
        if self._stream is not None:
            return True
        return False if self._is_document else None

    def has_whole_answer(self) -> bool:
        if self._stream is not None:
            return self._stream.has_whole_answer()
        if self._skimmer is not None:
            return self._skimmer.complete
        return self._typed and self._held.startswith((b"{", b"[")) and is_json(self._held)

    def error_frame(self, problem: Problem) -> bytes | None:
        if self._stream is None or self.backlog is not None:
            return None
        return self._stream.error_frame(problem)

    def feed(self, chunk: bytes, now: float) -> bool:
        if len(chunk) > MAX_CHUNK_BYTES or self.backlog is not None:
            self.template = NO_TEMPLATE
            return self._defer(chunk, now)
        if self._stream is not None:
            return self._feed_stream(self._stream, chunk, now)
        if self._skimmer is not None:
            self._skimmer.feed(chunk)
        elif self.response.unparsed is None:
            if not self._held:
                chunk = bytes(chunk).lstrip()
            room = MAX_BODY_BYTES - len(self._held)
            self._held += chunk[:room]
            if self._early_chunks is not None and chunk and self._start_text(now):
                return True
            if not self._is_document and self._held and self._is_stream():
                return self._start_stream(chunk[room:], now)
            if len(chunk) > room:
                self._start_skimming(chunk[room:])
        if self._first_line is None and (chunk[:2] == b'{"' or not is_keep_alive_text(chunk)):
            self.response.other_frames += 1
        return False

    def close(self, now: float) -> None:
        if self.backlog is not None:
            self._read_backlog(now)
        if self._stream is not None:
            self._stream.close(now)
            self.recognised = self._stream.recognised
            return
        self._is_document = True
        if self.response.unparsed is not None:
            return
        if self._skimmer is None:
            if (
                self._needs_answer
                and len(self._held) < 8
                and bytes(self._held.strip()) in _NO_ANSWERS
            ):
                fail_unfinished(self.response, answered=False, broke_off=not self._held)
                return
            if not self._held:
                return
            if (message := self._first_line or decode_body(self._held)) is not None:
                self._read_document(message)
                return
            if self._held.startswith(b"[") and self._read_batch():
                return
            self._start_skimming(b"")
        if self._skimmer is not None:
            self._read_outline(self._skimmer)

    def _start_text(self, now: float) -> bool:
        """If its first bytes cannot begin a JSON document or server-sent events."""
        times, held = self._early_chunks or [], self._held
        start = bytes(held[: len(BOM) + _LONGEST_START]).removeprefix(BOM)
        if start.startswith((b"{", b"[", *_SSE_STARTS)) or len(times) > _LONGEST_START:
            self._early_chunks = None
            return False
        if any(other.startswith(start) for other in (*_SSE_STARTS, *_NO_ANSWERS, BOM)):
            self._early_chunks = [*times, now]
            return False
        self.mark_unparsed("unknown_format")
        needs_answer = self._needs_answer and bool(self.dialect.paths)
        self._stream = TextReader(self.dialect, self.response, needs_answer)
        for at in times:
            self.response.note_chunk(at)
        self._stream.feed(bytes(held), now)
        self._held = bytearray()
        return True

    def _is_stream(self) -> bool:
        """A line that is a whole JSON object starts a stream if it is a dialect's frame, or if
        another line follows."""
        held = self._held
        if self._first_line is None:
            if held[0] != 123:  # an opening brace
                start = held[: len(BOM) + _LONGEST_START].removeprefix(BOM)
                if start[:1] != b"{":
                    self._is_document = len(start) >= _LONGEST_START
                    return start.startswith(_SSE_STARTS)
            end, self._searched = held.find(b"\n", self._searched), len(held)
            if end < 0:
                return False
            self._first_line, self._searched = decode_body(held[:end].removeprefix(BOM)), end
            if self._first_line is None:
                self._is_document = True
                return False
            if self._is_frame(self._first_line):
                return True
        start_of_rest, self._searched = self._searched, len(held)
        return _find_non_blank(held, start_of_rest) is not None

    def _is_frame(self, message: Json) -> bool:
        if (dialect := self._find_dialect(message)) is not None:
            return dialect.is_frame(message)
        if not is_keep_alive_message(message):
            self.response.other_frames += 1
        return False

    def _start_stream(self, rest: bytes, now: float) -> bool:
        held, self._held = bytes(self._held), bytearray()
        framer = SseFramer(json_lines=self._first_line is not None)
        self._first_line = None
        self._stream = stream = StreamReader(
            self.dialect, self.response, self._needs_answer, framer
        )
        for part in (held, rest):
            self._feed_stream(stream, part, now)
        return True

    def _feed_stream(self, stream: ResponseReader, chunk: bytes, now: float) -> bool:
        changed = stream.feed(chunk, now)
        self.recognised, self.template = stream.recognised, stream.template
        return changed

    def _start_skimming(self, rest: bytes) -> None:
        held, self._held = self._held.removeprefix(BOM).lstrip(), bytearray()
        self._is_document, self._first_line = True, None
        if held.startswith((b"{", b"[")):
            self._skimmer = response_skimmer(MAX_OUTLINE_BYTES)
            self._skimmer.feed(held)
            self._skimmer.feed(rest)
        else:
            is_other = not self._typed or held[:1] == b'"' or (not rest and is_json(held))
            self.mark_unparsed("unknown_format" if is_other else "malformed")

    def _read_outline(self, skimmer: Skimmer) -> None:
        if skimmer.too_large:
            self.mark_unparsed("too_large")
        elif not skimmer.complete:
            self.mark_unparsed("malformed")
            # Untyped, on a route that may answer in plain text, it may be text that looks so.
            if self._typed or (self._needs_answer and self.dialect.paths):
                fail_unfinished(self.response, answered=True, broke_off=True)
        elif (message := decode_object(skimmer.outline)) is not None:
            self._read_document(message)
        else:
            self.mark_unparsed("unknown_format" if is_json(skimmer.outline) else "malformed")

    def _read_batch(self) -> bool:
        """Returns whether what is held is a list of a dialect's answers."""
        marks = (dialect.output_mark for dialect in DIALECTS if dialect.batches_are_lists)
        answers = decode_list(self._held) if any(mark in self._held for mark in marks) else []
        if not answers or self._find_dialect(answers[0]) is None:
            return False
        for index, answer in enumerate(answers[:-1]):
            self._read({**answer, "index": index})
        self._read_document({**answers[-1], "index": len(answers) - 1})
        return True

    def _read_document(self, message: Json) -> None:
        response, expected = self.response, self.dialect
        has_output = self._read(message)
        response.model = self._model
        if response.error is not None:
            return
        if self._status >= 500:
            response.fault, response.error_code = classify_error(message)
        if not self.recognised:
            self.mark_unparsed("unknown_format")
            return
        # An app's own format can resemble a dialect by chance, but hardly down to its choices.
        certain = response.choices_seen or (self._needs_answer and self.dialect is expected)
        if not certain or self._status != 200 or is_whole(response, may_be_cut=False):
            return
        dialect = self.dialect
        if dialect.is_partial(message) or not (
            has_output and dialect.answers_every_choice(message)
        ):
            answered = bool(response.choices_seen) or "choices" not in message
            fail_unfinished(response, answered=answered, broke_off=False)
