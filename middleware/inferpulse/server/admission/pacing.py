"""Lets the requests that waited for KV room start a few at a time.

A reading of the cache does not show the requests that have just been admitted. Admitting all that
one reading seems to allow would overfill it.
"""

import math

# Time for a request to be tokenized and scheduled, and so to show in a reading.
SETTLE_S = 0.25


class KvPacer:
    def __init__(self) -> None:
        self._allowed = 0
        self._reading: int | None = None
        self._released_at = -math.inf

    def allow_one_more(self) -> None:
        """A request has ended, so another can take its place."""
        self._allowed = max(self._allowed, 1)

    def take(self, now: float, reading: int, release_size: int) -> bool:
        """Whether one request may start now. `reading` tells the readings apart."""
        if now - self._released_at < SETTLE_S:
            self._reading = reading  # too early to show the last release
        elif reading != self._reading:
            self._allowed, self._reading, self._released_at = release_size, reading, now
        if self._allowed == 0:
            return False
        self._allowed -= 1
        return True
