"""Splits a byte stream into frames. The frames are the same however the bytes arrive."""

import re
from collections.abc import Iterator

import msgspec

from inferpulse.server.wire.decoding import BOM, response_skimmer
from inferpulse.server.wire.skimmer import Skimmer

# Of a longer line, only the outline of its JSON is kept, and that has the same limit.
MAX_FRAME_BYTES = 1024 * 1024

_BEFORE_JSON = re.compile(rb"(?:\xef\xbb\xbf)?(?:data: ?)?(?=\{)")
_FIELDS = (b"data", b"event", b"error", b"id", b"retry")
_LINE_STARTS = (b"{", b":", BOM, *(field + b":" for field in _FIELDS))
# The names of events that change what their data means.
_find_telling_name = re.compile(rb"error|ping|pong|alive|beat", re.IGNORECASE).search


class Frame(msgspec.Struct, gc=False):
    data: bytes
    event: bytes = b""
    too_large: bool = False
    # A line that is neither JSON nor a field of SSE.
    bare: bool = False


class SseFramer:
    """Server-sent events. Lines end in LF, CRLF or CR, and a blank one ends the frame. A line of
    JSON is a frame by itself: servers send either kind under the other's content type."""

    __slots__ = (
        "_after_cr",
        "_data",
        "_event",
        "_first",
        "_frame_size",
        "_line",
        "_line_size",
        "_skimmer",
        "between_frames",
        "json_lines",
    )

    def __init__(self, json_lines: bool = False) -> None:
        # Which kind the last frame was.
        self.json_lines = json_lines
        self.between_frames = self._first = True
        self._line = bytearray()
        self._line_size = self._frame_size = 0
        self._skimmer: Skimmer | None = None
        self._data: list[bytes] = []
        self._event = b""
        self._after_cr = False

    @property
    def in_bare_text(self) -> bool:
        """Whether the unfinished line can become neither JSON nor a field."""
        if self._line_size > MAX_FRAME_BYTES:
            return self._skimmer is None
        begun = bytes(self._line[:8])
        return not any(start.startswith(begun[: len(start)]) for start in _LINE_STARTS)

    def feed(self, chunk: bytes) -> Iterator[Frame]:
        if not chunk:
            return
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if 13 in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        start = 0
        while (end := chunk.find(b"\n", start)) >= 0:
            if (frame := self._take_line(self._end_line(chunk[start:end]))) is not None:
                yield frame
            start = end + 1
        if start < len(chunk):
            self._hold(chunk[start:])
        self.between_frames = self._line_size == self._frame_size == 0

    def close(self) -> Iterator[Frame]:
        """The last frame, if the stream ended without closing it."""
        self._after_cr = False
        return self.feed(b"\n\n")

    def only_frame(self, chunk: bytes) -> bytes | None:
        """The data, if the chunk is exactly one plain frame. It then need not be fed."""
        if not self.between_frames or self._after_cr or 13 in chunk:
            return None
        if self.json_lines:
            data = chunk[:-1]
            plain = chunk[:1] == b"{" and chunk[-1] == 10
        else:
            start = 0
            if chunk[:6] == b"event:":
                start = chunk.find(b"\n") + 1
                if _find_telling_name(chunk, 6, start):
                    return None
            data = chunk[start + 6 : -2]
            plain = chunk[start : start + 6] == b"data: " and chunk[-2:] == b"\n\n"
        if not (plain and data) or 10 in data:
            return None
        self._first = False
        return data

    def _hold(self, part: bytes) -> None:
        was_held, self._line_size = self._line_size <= MAX_FRAME_BYTES, self._line_size + len(part)
        if self._skimmer is not None:
            self._skimmer.feed(part)
        elif was_held:
            self._line += part
            if self._line_size > MAX_FRAME_BYTES:
                self._start_skimming()

    def _start_skimming(self) -> None:
        line, self._line = self._line, bytearray()
        if (field := _BEFORE_JSON.match(line)) is not None:
            self._line += field[0]
            self._skimmer = response_skimmer(MAX_FRAME_BYTES - field.end() - 1)
            self._skimmer.feed(memoryview(line)[field.end() :])

    def _end_line(self, part: bytes) -> bytes | None:
        """The line that ends with this part; `None` if it is too large to read."""
        line: bytes | None = part
        if self._line_size or len(part) > MAX_FRAME_BYTES:
            self._hold(part)
            if self._skimmer is not None:
                too_large = self._skimmer.too_large
                line = None if too_large else bytes(self._line + self._skimmer.outline)
            else:
                line = bytes(self._line) if self._line_size <= MAX_FRAME_BYTES else None
            self._line.clear()
            self._line_size, self._skimmer = 0, None
        if line and self._first:
            line = line.removeprefix(BOM)
        self._first = False
        return line

    def _take_line(self, line: bytes | None) -> Frame | None:
        if line is None:
            if self.json_lines and not self._frame_size:
                return Frame(b"", too_large=True)
            self._frame_size += MAX_FRAME_BYTES + 1
            self._data.clear()
            return None
        if not line:
            return self._end_frame()
        field, _, value = line.partition(b":")
        if field in _FIELDS:
            self._take_field(field, value, len(line))
        elif field and (line := line.strip()):
            is_json = line[:1] == b"{"
            if not self._frame_size:
                self.json_lines |= is_json
                return Frame(line, bare=not is_json)
            return Frame(line, bare=True)
        return None

    def _take_field(self, field: bytes, value: bytes, size: int) -> None:
        self._frame_size += size
        if self._frame_size > MAX_FRAME_BYTES:
            self._data.clear()
        elif field == b"event":
            self._event = value.strip()
        elif field in (b"data", b"error"):
            self.json_lines = False
            self._data.append(value.removeprefix(b" "))
            if field == b"error":  # llama.cpp's own field, before September 2025
                self._event = field

    def _end_frame(self) -> Frame | None:
        frame = Frame(b"\n".join(self._data), self._event, self._frame_size > MAX_FRAME_BYTES)
        self._data.clear()
        self._event, self._frame_size = b"", 0
        return frame if frame.data or frame.too_large or frame.event == b"error" else None
