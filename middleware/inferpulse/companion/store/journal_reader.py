"""Reads journals back. A bad line is skipped and reported, and never costs the lines around it."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

from inferpulse.companion.store.saved_files import FormatError, open_text
from inferpulse.schema.event import SCHEMA_VERSION, Event

MAX_LINE_CHARS = 1024 * 1024
MAX_PROBLEMS = 100
# Near the recursion limit, a value can be read and then not be written.
MAX_DEPTH = 500
# Left around a line by editors, by `cat` on files with a BOM, and by a crash of the machine.
_PADDING = " \t\n\ufeff\x00\x1a"


class Problem(NamedTuple):
    path: Path
    line: int
    why: str

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}: {self.why}"


class JournalReader:
    """Iterates over the events of one file, or of a folder's files from the oldest, as
    dictionaries. An outcome's may have a `timeline`. Raises `OSError`, or `FormatError` if
    nothing in a file is an event."""

    def __init__(self, path: Path, containing: str = "") -> None:
        """A line without the text `containing` is passed over."""
        self.path = path
        self._containing = containing
        self.skipped = 0
        # The first hundred of those skipped.
        self.problems: list[Problem] = []

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.skipped, self.problems = 0, []
        paths = sorted(self.path.glob("*.jsonl*")) if self.path.is_dir() else [self.path]
        if not paths:
            raise FormatError(f"{self.path} holds no .jsonl files.")
        found = False
        for path in paths:
            for event in self._read(path):
                found = True
                yield event
        if self.problems and not found and not self._containing:
            raise FormatError(f"No events could be read. {self.problems[0]}.")

    def _read(self, path: Path) -> Iterator[dict[str, Any]]:
        number = 0
        try:
            with open_text(path) as file:
                for number, line in enumerate(_lines(file), 1):
                    if line is None:
                        self._skip(path, number, f"longer than {MAX_LINE_CHARS} characters")
                    elif self._containing in line and (text := line.strip(_PADDING)):
                        parsed = _parse(text, is_last=not line.endswith("\n"))
                        if isinstance(parsed, str):
                            self._skip(path, number, parsed)
                        else:
                            yield parsed
        except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError):
            self._skip(path, number + 1, "the file is cut short or damaged from here on")

    def _skip(self, path: Path, line: int, why: str) -> None:
        self.skipped += 1
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(Problem(path, line, why))


def is_too_deep(document: dict[str, Any]) -> bool:
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        values = (v for item in level for v in (item.values() if type(item) is dict else item))
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return False
    return True


def _lines(file: IO[str]) -> Iterator[str | None]:
    """`None` stands for a line that is too long to hold."""
    while line := file.readline(MAX_LINE_CHARS):
        if len(line) < MAX_LINE_CHARS or line.endswith("\n"):
            yield line
            continue
        while line and not line.endswith("\n"):
            line = file.readline(MAX_LINE_CHARS)
        yield None


def _parse(text: str, *, is_last: bool) -> dict[str, Any] | str:
    """The event, or why the line is not one."""
    try:
        event = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return "the last line is torn" if is_last else "not JSON"
    if not isinstance(event, dict) or "v" not in event:
        return "not an event"
    if isinstance(event["v"], int) and event["v"] != SCHEMA_VERSION:
        return f"format {event['v']!r:.20}, and this release reads {SCHEMA_VERSION}"
    if text.count("[") + text.count("{") > MAX_DEPTH and is_too_deep(event):
        return f"nested more than {MAX_DEPTH} levels deep"
    try:
        # A later release may add sources, so that field is not checked.
        msgspec.convert({**event, "source": "hook"}, Event)
    except msgspec.ValidationError as error:
        return f"not an event: {error}"
    return event
