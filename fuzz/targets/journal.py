"""A journal: it gives events or a `FormatError`, and damage never costs the lines around it."""

import json
from collections.abc import Iterator
from contextlib import suppress

from fuzz import seed_files
from fuzz.targets import take_header, with_header
from inferpulse.companion.store import journal_reader
from inferpulse.companion.store.journal_reader import MAX_PROBLEMS, JournalReader
from inferpulse.companion.store.saved_files import FormatError

MAX_INPUT_BYTES = 8192
_FIRST, _LAST = seed_files.JOURNAL_LINES[0], seed_files.JOURNAL_LINES[-1]

journal_reader.MAX_LINE_CHARS = 4096  # the real limit is a MiB, which no input would reach


def seeds() -> Iterator[bytes]:
    return map(with_header, [*seed_files.journals(), b"[" * 3000, b"x" * 5000, b"x\n" * 120])


def check(data: bytes) -> None:
    _, content = take_header(data)
    alone = JournalReader(seed_files.write(content))
    with suppress(FormatError):
        assert all(event["v"] == 1 and type(event["seq"]) is int for event in alone)
    assert len(alone.problems) == min(alone.skipped, MAX_PROBLEMS)
    events = list(JournalReader(seed_files.write(_FIRST + content + b"\n" + _LAST)))
    assert (events[0], events[-1]) == (json.loads(_FIRST), json.loads(_LAST))
