"""The released fixtures as seeds, and a file to put an input in."""

import gzip
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

_FIXTURES = Path(__file__).parents[1] / "tests/export/fixtures"
_FOLDER = tempfile.TemporaryDirectory()

JOURNAL_LINES = (_FIXTURES / "format-1.jsonl").read_bytes().splitlines(keepends=True)
INCIDENT = (_FIXTURES / "format-1-incident.json").read_bytes()


def journals() -> Iterator[bytes]:
    yield b"".join(JOURNAL_LINES)
    yield b"".join(line for line in JOURNAL_LINES if b'"timeline"' not in line)
    yield b"".join(_without(line, "timeline") for line in JOURNAL_LINES)
    for start in range(0, len(JOURNAL_LINES), 4):
        yield b"".join(JOURNAL_LINES[start : start + 4])
    yield from _other_encodings(b"".join(JOURNAL_LINES[:6]))


def incidents() -> Iterator[bytes]:
    yield INCIDENT
    yield _without(INCIDENT, "requests")
    yield _without(INCIDENT, "events", "state")
    yield (small := _without(INCIDENT, "requests", "events"))
    yield from _other_encodings(small)


def write(content: bytes) -> Path:
    path = Path(_FOLDER.name, "input")
    path.write_bytes(content)
    return path


def _without(document: bytes, *names: str) -> bytes:
    kept = {name: value for name, value in json.loads(document).items() if name not in names}
    return json.dumps(kept, separators=(",", ":")).encode() + b"\n"


def _other_encodings(content: bytes) -> Iterator[bytes]:
    wide = content.decode().replace("\n", "\r\n").encode("utf-16")
    yield wide
    yield content.decode().encode("utf-8-sig")
    for level in (0, 9):  # at 0 the text is still there to be changed
        yield gzip.compress(content, level, mtime=0)
    yield gzip.compress(wide, 0, mtime=0)
