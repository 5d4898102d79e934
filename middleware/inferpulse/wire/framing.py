"""Splits a byte stream into frames. The frames are the same however the bytes arrive."""

from collections.abc import Iterator

import msgspec

MAX_FRAME_BYTES = 1024 * 1024
_BOM = b"\xef\xbb\xbf"


class Frame(msgspec.Struct, gc=False):
    data: bytes
    event: bytes = b""
    too_large: bool = False


class Framer:
    """Newline-delimited frames: one for each line that is not blank."""

    __slots__ = ("_first", "_line", "_line_size", "between_frames")

    def __init__(self) -> None:
        self.between_frames = True
        self._line = bytearray()
        self._line_size = 0
        self._first = True

    def feed(self, chunk: bytes) -> Iterator[Frame]:
        start = 0
        while (end := chunk.find(b"\n", start)) >= 0:
            if (frame := self._end_line(chunk, start, end)) is not None:
                yield frame
            start = end + 1
        self._hold(chunk, start, len(chunk))
        self.between_frames = self._line_size == 0

    def close(self) -> Iterator[Frame]:
        """The last frame, if the stream ended without closing it."""
        return self.feed(b"\n\n")

    def only_frame(self, chunk: bytes) -> bytes | None:
        """The data, if the chunk is exactly one plain frame. It then need not be fed."""
        if self.between_frames and chunk.find(b"\n") == len(chunk) - 1 and chunk.startswith(b"{"):
            self._first = False
            return chunk[:-1]
        return None

    def _take_line(self, line: bytes | None) -> Frame | None:
        """`None` stands for a line that was over the limit."""
        if line is None:
            return Frame(b"", too_large=True)
        return Frame(line) if line.strip() else None

    def _hold(self, chunk: bytes, start: int, end: int) -> None:
        self._line_size += end - start
        if self._line_size <= MAX_FRAME_BYTES:
            self._line += chunk[start:end]
        else:
            self._line.clear()

    def _end_line(self, chunk: bytes, start: int, end: int) -> Frame | None:
        self._hold(chunk, start, end)
        line = bytes(self._line) if self._line_size <= MAX_FRAME_BYTES else None
        self._line.clear()
        self._line_size = 0
        if line and self._first:
            line = line.removeprefix(_BOM)
        self._first = False
        return self._take_line(line)


class SseFramer(Framer):
    """Server-sent events. Lines end in LF, CRLF or CR, and a blank one ends the frame."""

    __slots__ = ("_after_cr", "_data", "_event", "_frame_size")

    def __init__(self) -> None:
        super().__init__()
        self._data: list[bytes] = []
        self._event = b""
        self._frame_size = 0
        self._after_cr = False

    def feed(self, chunk: bytes) -> Iterator[Frame]:
        if not chunk:
            return
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if 13 in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        yield from super().feed(chunk)
        self.between_frames &= self._frame_size == 0

    def close(self) -> Iterator[Frame]:
        self._after_cr = False
        return super().close()

    def only_frame(self, chunk: bytes) -> bytes | None:
        start = 0
        if chunk[:6] == b"event:":
            start = chunk.find(b"\n") + 1
            if chunk.find(b"error", 0, start) >= 0:
                return None
        data = chunk[start + 6 : -2]
        if not (
            data
            and self.between_frames
            and chunk[start : start + 6] == b"data: "
            and chunk[-2:] == b"\n\n"
            and 10 not in data
            and 13 not in chunk
            and not self._after_cr
        ):
            return None
        self._first = False
        return data

    def _take_line(self, line: bytes | None) -> Frame | None:
        if line == b"":
            return self._end_frame()
        if line is not None and line.startswith(b":"):
            return None
        self._frame_size += MAX_FRAME_BYTES + 1 if line is None else len(line)
        if line is None or self._frame_size > MAX_FRAME_BYTES:
            self._data.clear()
            return None
        field, _, value = line.partition(b":")
        if field == b"event":
            self._event = value.strip()
        elif field in (b"data", b"error"):
            self._data.append(value.removeprefix(b" "))
            if field == b"error":  # llama.cpp's own field, before September 2025
                self._event = field
        return None

    def _end_frame(self) -> Frame | None:
        frame = Frame(b"\n".join(self._data), self._event, self._frame_size > MAX_FRAME_BYTES)
        self._data.clear()
        self._event, self._frame_size = b"", 0
        return frame if frame.data or frame.too_large or frame.event == b"error" else None
