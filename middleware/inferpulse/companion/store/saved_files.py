"""Opens journals and incidents, also if gzipped, with a BOM, or saved again as UTF-16."""

import codecs
import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


class FormatError(ValueError):
    """The file is not one of ours, or is from a later version."""


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    """By content, since names get changed. Any line ending is read as a newline."""
    with path.open("rb") as file:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        yield io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", errors="replace")
