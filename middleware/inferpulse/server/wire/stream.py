"""Reads a stream of server-sent events or of JSON lines."""

import re
from collections.abc import Iterable

import msgspec

from inferpulse.server.wire import keep_alive
from inferpulse.server.wire.decoding import decode_object, response_skimmer
from inferpulse.server.wire.dialect import Dialect, Problem, read_error
from inferpulse.server.wire.framing import MAX_FRAME_BYTES, Frame, SseFramer
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.reader import MAX_CHUNK_BYTES, NO_TEMPLATE, ResponseReader
from inferpulse.server.wire.whole import fail_unfinished, is_whole

_MAX_TEMPLATE_BYTES = 1024
_find_indexes = re.compile(rb'"index"\s*:\s*(\d{1,4})').findall


class StreamReader(ResponseReader):
    """After the first output, a frame is not parsed if its bytes show that it holds text and
    nothing notable. Whoever compares a chunk with `template` instead must never pass one that
    `_is_ordinary` would not."""

    __slots__ = (
        "_expected",
        "_framer",
        "_head",
        "_key_at",
        "_mark_at",
    )
    _parse = staticmethod(decode_object)

    def __init__(
        self, dialect: Dialect, response: ParsedResponse, needs_answer: bool, framer: SseFramer
    ) -> None:
        ResponseReader.__init__(self, dialect, response, needs_answer)
        self._expected = dialect
        self._framer = framer
        # What stands before the text in the last ordinary frame.
        self._head = b""
        # Where its data has the text's key, and the dialect's mark.
        self._key_at = self._mark_at = 0

    @property
    def streams(self) -> bool:
        return True

    def has_whole_answer(self) -> bool:
        response = self.response
        is_sound = self.recognised and response.error is None and not response.has_no_ending
        return is_sound and is_whole(response, may_be_cut=True)

    def error_frame(self, problem: Problem) -> bytes | None:
        if not self._framer.between_frames or self.backlog is not None:
            return None
        if self._framer.json_lines:
            return msgspec.json.encode(self.dialect.error_body(problem)) + b"\n"
        return self.dialect.error_event(problem)

    def close(self, now: float) -> None:
        self._read_backlog(now)
        response = self.response
        if response.ended or response.error is not None:
            return
        last_frames = list(self._framer.close())
        torn = any(map(_is_torn, last_frames))
        if not (torn and self.recognised):
            only_torn = torn and not self._has_content
            self._take_all(last_frames, now)
            if only_torn and self._needs_answer and response.error is None:
                fail_unfinished(response, answered=True, broke_off=True)
        if not response.ended and response.error is None:
            self._judge_ending(broke_off=True)

    def _judge_ending(self, *, broke_off: bool) -> None:
        response = self.response
        if self.recognised and is_whole(response, may_be_cut=broke_off):
            return
        # An app's own format can resemble a dialect by chance, but hardly down to its output.
        if self.recognised and (self.dialect is self._expected or response.chunks):
            if response.unparsed != "too_large":  # that frame may have been the ending
                fail_unfinished(response, answered=True, broke_off=broke_off)
        elif self._needs_answer and not (self._has_content or self.recognised):
            fail_unfinished(response, answered=False, broke_off=broke_off)
        else:
            self.mark_unparsed("unknown_format")

    def feed(self, chunk: bytes, now: float) -> bool:
        """Most of a stream's frames differ only in their text, so what surrounds that is kept
        as the `template`."""
        response, size = self.response, len(chunk)
        if size > MAX_CHUNK_BYTES or self.backlog is not None:
            self.template = NO_TEMPLATE
            return self._defer(chunk, now)
        if type(chunk) is not bytes:
            chunk = bytes(chunk)
        data = self._framer.only_frame(chunk) if size < MAX_FRAME_BYTES else None
        if data is None or response.ended or response.error is not None:
            self.template = NO_TEMPLATE
            self._feed_framer(chunk, now)
            return True
        if response.chunks and data[0] == 123:
            # Where frames differ after their text too, the head still need not be searched.
            start = self._key_at if chunk.startswith(self._head) else 0
            if self._is_ordinary(data, start):
                if self.template is NO_TEMPLATE:
                    self._keep_template(chunk, data)
                response.note_chunk(now)
                return False
        self.template = NO_TEMPLATE
        self._take_notable(data, now)
        return True

    def _feed_framer(self, chunk: bytes, now: float) -> None:
        self._take_all(self._framer.feed(chunk), now)
        # Bare text that is typed as a stream may never end a line.
        unframed = not self.recognised and self._framer.in_bare_text
        if unframed and not keep_alive.is_keep_alive_text(chunk):
            self.response.other_frames += 1

    def _keep_template(self, chunk: bytes, data: bytes) -> None:
        if len(chunk) > _MAX_TEMPLATE_BYTES or (text := self.dialect.find_text(data)) is None:
            return
        (start, end), mark_at = text.span(1), data.find(self.dialect.output_mark)
        # After a backslash the text goes on, and its rest must not be kept.
        if data[end - 1] != 92 and not start - 1 <= mark_at <= end:
            offset = chunk.index(data)
            self._head = chunk[: offset + start]
            self.template = self._head, chunk[offset + end :], len(chunk) - (end - start)
            self._key_at, self._mark_at = text.start(), mark_at

    def _take_all(self, frames: Iterable[Frame], now: float) -> None:
        response = self.response
        for frame in frames:
            if not response.ended and response.error is None:
                self._take(frame, now)

    def _take(self, frame: Frame, now: float) -> None:
        data, response = frame.data, self.response
        if frame.too_large:
            response.unparsed = "too_large"
            self._note_unreadable()
        elif frame.event == b"error":
            read_error(self._parse(data) or data[:256].decode(errors="replace"), response)
        elif frame.event and keep_alive.is_keep_alive_event(frame.event):
            pass
        elif frame.bare and self.recognised and not self._framer.json_lines:
            pass  # a field that SSE does not have, which clients ignore
        elif response.chunks and self._is_ordinary(data):
            response.note_chunk(now)
        else:
            self._take_notable(data, now)

    def _take_notable(self, data: bytes, now: float) -> None:
        response = self.response
        if data[-1:] != b"}" and data.strip() == b"[DONE]":
            # It ends a choice that gave no reason, but only in the dialect that has it.
            response.ended = self.dialect.ends_with_done and response.chunks > 0
            self._judge_ending(broke_off=False)
            response.ended = True
        elif (parsed := self._parse(data)) is None:
            is_keep_alive = keep_alive.is_keep_alive_text(data) is not None
            if not is_keep_alive:
                self.mark_unparsed("malformed" if self.recognised else "unknown_format")
            if not self.recognised:
                is_text = not (is_keep_alive or data.startswith(b"{"))
                self._note_unreadable(is_keep_alive, now if is_text else None)
        elif self._read(parsed):
            response.note_chunk(now)
        elif response.has_no_ending or not self.recognised:
            is_text = not self.recognised and keep_alive.holds_text(parsed)
            is_keep_alive = keep_alive.is_keep_alive_message(parsed)
            self._note_unreadable(is_keep_alive, now if is_text else None)

    def _is_ordinary(self, data: bytes, start: int = 0) -> bool:
        """What comes before `start` is known to be the beginning of an ordinary frame."""
        dialect, seen = self.dialect, self.response.choices_seen
        if seen == self.response.choices_ended and seen:
            return False  # only usage is left to come
        found = dialect.scan_one_choice(data, start) if seen == 1 else dialect.scan(data, start)
        if not (found and dialect.text_starts.issuperset(found)):
            return False
        if start <= self._mark_at and (data[0] != 123 or data.find(dialect.output_mark) < 0):
            return False
        if seen > 1:
            for index in _find_indexes(data):
                if not seen >> int(index) & 1:
                    return False
        return True

    def _note_unreadable(self, is_keep_alive: bool = False, text_at: float | None = None) -> None:
        """On a dialect's own route, text outside the dialect is more likely a greeting."""
        if text_at is not None and not self._expected.paths:
            self.response.note_chunk(text_at)
        else:
            self.response.other_frames += not is_keep_alive
        # On a generic name such as `/generate`, an empty text or `pong` may be the model's answer.
        self._has_content |= not (is_keep_alive and self._expected.paths)


def _is_torn(frame: Frame) -> bool:
    if not frame.data.startswith(b"{"):
        return False
    skimmer = response_skimmer(MAX_FRAME_BYTES)
    skimmer.feed(frame.data)
    return not (skimmer.complete or skimmer.too_large)
