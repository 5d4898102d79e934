"""Bounds the memory of the bodies that have no slot yet."""

from typing import Protocol

# What a message takes beside its bytes. A client can send a body one byte at a time.
_MESSAGE_BYTES = 512


class Upload(Protocol):
    def evict(self) -> None:
        """Refuse the request, and let go of its body."""


class UploadBudget:
    """One for each worker, used only on its event loop. Nobody's key has been checked yet, so an
    upload that has stalled gives way to one that advances."""

    def __init__(self, max_bytes: int) -> None:
        self._free = max_bytes
        self._held: dict[Upload, int] = {}
        # Those that are still arriving, the longest silent first.
        self._unfinished: dict[Upload, None] = {}

    def take(self, upload: Upload, size: int, *, last: bool) -> bool:
        """Counts a message, which is in memory already. Returns whether it fits."""
        self._held[upload] = self._held.get(upload, 0) + size + _MESSAGE_BYTES
        self._free -= size + _MESSAGE_BYTES
        self._unfinished.pop(upload, None)
        while self._free < 0 and self._unfinished:
            stalest = next(iter(self._unfinished))
            self.release(stalest)
            stalest.evict()
        if not last:
            self._unfinished[upload] = None
        return self._free >= 0

    def release(self, upload: Upload) -> None:
        self._free += self._held.pop(upload, 0)
        self._unfinished.pop(upload, None)
