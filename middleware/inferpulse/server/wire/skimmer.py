"""Reduces a JSON document of any size to a small outline, as its bytes pass.

The outline is JSON too. Long strings are cut short, and an array or a deep object becomes `[0]` or
`{"":0}` unless it is empty. It is the same however the bytes arrive. What is left out is not
checked. A streaming parser would not do: it builds every number, and holds each whole string.
"""

import re
from itertools import accumulate

_BLOCK_BYTES = 64 * 1024
_SMALL_WINDOW_BYTES = 256
# Near the top are ids and model names: room for 128 characters, each escaped at its longest.
_TOP_STRING_BYTES = 1600
_DEEP_STRING_BYTES = 64

_BLANK = re.compile(rb"\s*+")
# No group is repeated with `*+`: before Python 3.11.5, that can end a match in the wrong place.
_NO_BRACKETS = re.compile(rb'(?:[^"\[\]{}]++|"[^"]{0,%d}+")*' % _DEEP_STRING_BYTES)
_WHOLE_CHARACTERS = re.compile(
    rb"(?:[^\\\x80-\xff]++|[\xc0-\xff][\x80-\xbf]++(?=.)|\\[^u]"
    rb"|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*",
    re.DOTALL,
)
_KEY = re.compile(rb'"(\w+)"\s*:\s*\Z')
# Each bracket becomes its change of depth, as a signed byte.
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_UNMARKED = bytes(set(range(256)) - set(b'"[]{}'))


class Skimmer:
    """Keeps objects down to `max_depth`, and of arrays only those under `array_keys`. It is fed
    from the document's opening bracket on."""

    def __init__(self, max_bytes: int, max_depth: int, array_keys: tuple[bytes, ...] = ()) -> None:
        self.outline = bytearray()
        self.complete = False
        self._max_bytes = max_bytes
        self._max_depth = max_depth
        self._array_keys = array_keys
        self._open = bytearray()
        self._skipped_depth = 0
        # What stands for the contents of the value being skipped, until it is known to have any.
        self._filler = b""
        self._in_string = self._escaped = self._has_trailer = False
        self._string = bytearray()

    @property
    def too_large(self) -> bool:
        """The outline itself has passed its limit, and nothing more is read."""
        return len(self.outline) > self._max_bytes

    def feed(self, data: bytes | bytearray | memoryview) -> None:
        with memoryview(data) as view:
            for start in range(0, len(view), _BLOCK_BYTES):
                if self.too_large or self._has_trailer:
                    return
                self._read_block(bytes(view[start : start + _BLOCK_BYTES]))

    def _read_block(self, block: bytes) -> None:
        masked, at = self._mask_escapes(block), 0
        while at < len(block) and not (self.complete or self.too_large):
            if self._skipped_depth:
                at = self._skip_value(masked, at)
            elif self._in_string:
                at = self._read_string(block, masked, at)
            else:
                at = self._read_structure(block, masked, at)
        if self.complete and (trailer := block[at:].lstrip()):
            self.outline += trailer[:1]  # so that the outline is as invalid as the document
            self._has_trailer = True

    def _mask_escapes(self, block: bytes) -> bytes:
        """A copy of the same length, in which every quotation mark starts or ends a string."""
        if self._escaped and block[0] in b'\\"':
            block = b"." + block[1:]
        if 92 in block:
            block = block.replace(b"\\\\", b"..").replace(b'\\"', b"..")
        self._escaped = block[-1] == 92
        return block

    def _read_structure(self, block: bytes, masked: bytes, start: int) -> int:
        at = _end_of(_NO_BRACKETS, masked, start)
        self.outline += block[start : min(at, start + self._max_bytes + 1 - len(self.outline))]
        if at == len(block):
            return at
        mark = block[at]
        if mark == 34:
            self._in_string = True
            return at + 1
        if mark in b"]}":
            del self._open[-1:]
            self.complete = not self._open
        elif self._keeps(mark):
            self._open.append(mark)
        else:
            self._skipped_depth, self._filler = 1, b"0" if mark in b"[" else b'"":0'
        self.outline.append(mark)
        return at + 1

    def _keeps(self, bracket: int) -> bool:
        if len(self._open) >= self._max_depth:
            return False
        if bracket in b"{":
            return True
        key = _KEY.search(self.outline[-32:])
        return key is not None and key[1] in self._array_keys

    def _read_string(self, block: bytes, masked: bytes, start: int) -> int:
        room = _TOP_STRING_BYTES if len(self._open) <= 2 else _DEEP_STRING_BYTES
        end, text = masked.find(b'"', start), self._string
        wanted = start + room + 1 - len(text)
        text += block[start : wanted if end < 0 else min(wanted, end)]
        if end < 0:
            return len(block)
        if len(text) > room:
            del text[_end_of(_WHOLE_CHARACTERS, text, 0) :]
        self.outline += b'"' + text + b'"'
        text.clear()
        self._in_string = False
        return end + 1

    def _skip_value(self, masked: bytes, at: int) -> int:
        """Passes over whole windows, which grow until one holds the value's end and then shrink."""
        if self._filler:
            if (at := _end_of(_BLANK, masked, at)) == len(masked):
                return at
            if masked[at] not in b"]}":
                self.outline += self._filler
            self._filler = b""
        size, growth = _SMALL_WINDOW_BYTES if at else _BLOCK_BYTES, 4
        while at < len(masked):
            if self._in_string:
                if not (at := masked.find(b'"', at) + 1):
                    break
                self._in_string = False
            window = masked[at : at + size]
            lowest, change, in_string = _measure_depth(window)
            if self._skipped_depth + lowest > 0:
                self._skipped_depth += change
                self._in_string = in_string
                at, size = at + len(window), size * growth
            elif len(window) > _SMALL_WINDOW_BYTES:
                size, growth = len(window) // 4, 1
            else:
                return self._finish_value(masked, at)
        return len(masked)

    def _finish_value(self, masked: bytes, at: int) -> int:
        while self._skipped_depth:
            at = _end_of(_NO_BRACKETS, masked, at)
            if masked[at] == 34:
                at = masked.index(b'"', at + 1)
            else:
                self._skipped_depth += 1 if masked[at] in b"[{" else -1
            at += 1
        self.outline.append(masked[at - 1])
        self.complete = not self._open
        return at


def _measure_depth(window: bytes) -> tuple[int, int, bool]:
    """The lowest and the last depth, counted from 0, and whether the window ends in a string."""
    marks = window.translate(_DEPTH_CHANGES, _UNMARKED).replace(b'""', b"")
    pieces = marks.split(b'"')
    changes = b"".join(pieces[::2]).replace(b"\x01\xff", b"").replace(b"\x01\xff", b"")
    depths = list(accumulate(memoryview(changes).cast("b"), initial=0))
    return min(depths), depths[-1], len(pieces) % 2 == 0


def _end_of(pattern: re.Pattern[bytes], data: bytes | bytearray, start: int) -> int:
    return found.end() if (found := pattern.match(data, start)) else start
