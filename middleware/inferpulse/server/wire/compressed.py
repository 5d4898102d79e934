"""Reads a compressed response, by handing an inflated copy to the reader for its type."""

import zlib

from inferpulse.schema.codes import Unparsed
from inferpulse.server.wire.reader import SLICE_BYTES, ResponseReader

ENCODINGS = (b"gzip", b"x-gzip", b"deflate")
MAX_INFLATED_BYTES = 128 * 1024 * 1024
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class CompressedReader(ResponseReader):
    """One call inflates at most a slice. The compressed bytes that are left wait in `backlog`."""

    __slots__ = ("_inflated_bytes", "_inflater", "_inner")

    def __init__(self, inner: ResponseReader) -> None:
        ResponseReader.__init__(self, inner.dialect, inner.response, needs_answer=False)
        # `None` once the response has turned out to be unreadable.
        self._inner: ResponseReader | None = inner
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        self._inflated_bytes = 0

    @property
    def streams(self) -> bool | None:
        return None if self._inner is None else self._inner.streams

    def has_whole_answer(self) -> bool:
        return self._inner is not None and self._inner.has_whole_answer()

    def feed(self, chunk: bytes, now: float) -> bool:
        if self._inner is None:
            return super().feed(chunk, now)
        self._read_backlog(now)
        self.backlog = memoryview(chunk)
        self.read_slice(now)
        return True

    def read_slice(self, now: float) -> None:
        backlog, inner, self.backlog = self.backlog, self._inner, None
        if backlog is None or inner is None:
            return None
        if self._inflater.eof:  # gzip allows several members, one after the other
            self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        inflater, taken = self._inflater, backlog[:SLICE_BYTES]
        try:
            plain = inflater.decompress(taken, SLICE_BYTES)
        except zlib.error:
            return self._give_up("compressed")
        self._inflated_bytes += len(plain)
        if self._inflated_bytes > MAX_INFLATED_BYTES:
            return self._give_up("too_large")
        if plain:
            inner.feed(plain, now)
            self.recognised = inner.recognised
        unread = len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
        rest = backlog[len(taken) - unread :]
        # After a full slice, zlib may hold more output though it has taken all of the input.
        if rest or len(plain) == SLICE_BYTES:
            self.backlog = rest
        return None

    def close(self, now: float) -> None:
        self._read_backlog(now)
        if self._inner is not None:
            self._inner.close(now)
            self.recognised = self._inner.recognised

    def _give_up(self, why: Unparsed) -> None:
        self._inner, self.recognised = None, False
        self.response.output_tokens = None  # a running count would be short
        self.mark_unparsed(why)
