"""Bounds the memory of the bodies that wait for a slot."""


class UploadBudget:
    """One for each worker, used only on its event loop."""

    def __init__(self, max_bytes: int) -> None:
        self._free = max_bytes

    def take(self, size: int) -> bool:
        """Counts the bytes, which are in memory already. Returns whether they fit."""
        self._free -= size
        return self._free >= 0

    def give_back(self, size: int) -> None:
        self._free += size
