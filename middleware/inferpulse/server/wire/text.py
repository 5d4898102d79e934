"""Reads a stream of plain text: when its output began, and how many chunks it had."""

from inferpulse.server.wire.keep_alive import is_keep_alive_text
from inferpulse.server.wire.reader import MAX_KEEP_ALIVE_BYTES, ResponseReader


class TextReader(ResponseReader):
    __slots__ = ()

    @property
    def streams(self) -> bool:
        return True

    def feed(self, chunk: bytes, now: float) -> bool:
        if len(chunk) <= MAX_KEEP_ALIVE_BYTES and is_keep_alive_text(chunk):
            return super().feed(chunk, now)
        self._has_content = True
        self.response.note_chunk(now)
        return self.response.chunks == 1
