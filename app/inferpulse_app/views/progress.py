"""A drain's progress on stderr: one line that is rewritten, or in a log a line for each change."""

import sys

from inferpulse_app.views import values


class DrainProgress:
    def __init__(self) -> None:
        self._in_place = sys.stderr.isatty()
        self._in_flight: int | None = None
        self._width = 0

    def show(self, in_flight: int, waited: float) -> None:
        text = f"Draining for {waited:.0f} s: {values.pluralize(in_flight, 'request')} in flight"
        if self._in_place:
            self._write(f"\r{text.ljust(self._width)}")
            self._width = max(self._width, len(text))
        elif in_flight != self._in_flight:
            self._write(f"{text}\n")
        self._in_flight = in_flight

    def clear(self) -> None:
        if self._width:
            self._write(f"\r{' ' * (self._width + len('^C'))}\r")

    def _write(self, text: str) -> None:
        sys.stderr.write(text)
        sys.stderr.flush()
