"""Progress on stderr: one line that is rewritten, or in a log a line now and then."""

import sys
import time

from inferpulse_app.views import values

# A replay says nothing for this long. After that, it speaks so often on a terminal and in a log.
_QUIET_S, _TERMINAL_S, _LOG_S = 2.0, 0.2, 5.0


class _Progress:
    def __init__(self) -> None:
        self._in_place = sys.stderr.isatty()
        self._width = 0

    def clear(self) -> None:
        if self._width:
            self._write(f"\r{' ' * (self._width + len('^C'))}\r")

    def _show(self, text: str) -> None:
        self._write(f"\r{text.ljust(self._width)}" if self._in_place else f"{text}\n")
        self._width = max(self._width, len(text)) * self._in_place

    def _write(self, text: str) -> None:
        sys.stderr.write(text)
        sys.stderr.flush()


class DrainProgress(_Progress):
    _in_flight: int | None = None

    def show(self, in_flight: int, waited: float) -> None:
        if self._in_place or in_flight != self._in_flight:
            requests = values.pluralize(in_flight, "request")
            self._show(f"Draining for {waited:.0f} s: {requests} in flight")
        self._in_flight = in_flight


class ReplayProgress(_Progress):
    def __init__(self) -> None:
        super().__init__()
        self._began, self._next_s, self._requests = time.monotonic(), _QUIET_S, 0

    def add(self, requests: int) -> None:
        self._requests += requests
        if (waited := time.monotonic() - self._began) >= self._next_s:
            self._next_s = waited + (_TERMINAL_S if self._in_place else _LOG_S)
            self._show(f"Replaying for {waited:.0f} s: {self._requests:,} requests so far")
