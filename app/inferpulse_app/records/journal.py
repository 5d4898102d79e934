"""Reads a journal's entries, validated and deduplicated, and counts skipped lines."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from inferpulse.companion.store.journal_reader import JournalReader
from inferpulse.companion.store.saved_files import FormatError
from inferpulse.schema.catalogue import KINDS
from inferpulse.schema.timeline import SavedEvent, Timeline
from inferpulse_app.records.files import translate_read_errors
from inferpulse_app.records.schema import RequestData

MAX_REPORTED_PROBLEMS = 5
MAX_RUNS = 50_000
_REQUEST_FAMILIES = ("request", "prefill", "generation")
_NO_DATA = RequestData()


class JournalEntry(NamedTuple):
    event: SavedEvent
    data: RequestData
    timeline: Timeline | None


def parse_entry(raw: dict[str, Any]) -> JournalEntry:
    """Raises `msgspec.ValidationError`."""
    event = msgspec.convert(raw, SavedEvent)
    kind = KINDS.get(event.kind)
    typed = kind is not None and (kind.family in _REQUEST_FAMILIES or kind.name == "cache_trim")
    data = msgspec.convert(event.data, RequestData) if typed else _NO_DATA
    return JournalEntry(event, data, msgspec.convert(raw.get("timeline"), Timeline | None))


class Journal:
    """Some journals as one, each a file or a folder. Iterate over it once."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.repeated = self.skipped = 0
        self._paths = paths
        self._problems: list[str] = []
        self._seen = _SeenSeqs()

    def __iter__(self) -> Iterator[JournalEntry]:
        for path in self._paths:
            reader, mistyped, is_empty = JournalReader(path), list[str](), True
            with translate_read_errors(path):
                for raw in reader:
                    try:
                        line = parse_entry(raw)
                    except msgspec.ValidationError as error:
                        self.skipped += 1
                        if len(mistyped) < MAX_REPORTED_PROBLEMS:
                            mistyped.append(f"{path}, event {raw['seq']}: {error}")
                        continue
                    is_empty = False
                    if self._seen.add(line.event):
                        yield line
                    else:
                        self.repeated += 1
                if is_empty:
                    why = mistyped[0] if mistyped else f"{path} is empty"
                    raise FormatError(f"No events could be read. {why}.")
            self.skipped += reader.skipped
            self._problems += *map(str, reader.problems), *mistyped

    def lines_of(self, request_id: str) -> Iterator[JournalEntry]:
        """Reads the files again. A tool that rewrote them may have escaped other characters."""
        seen, is_plain = _SeenSeqs(), request_id.isascii() and request_id.isalnum()
        for path in self._paths:
            with translate_read_errors(path):
                for raw in JournalReader(path, containing=request_id * is_plain):
                    with suppress(msgspec.ValidationError):
                        line = parse_entry(raw)
                        if line.event.request_id == request_id and seen.add(line.event):
                            yield line

    @property
    def missing(self) -> int | None:
        return self._seen.missing

    def warnings(self) -> Iterator[str]:
        problems = self._problems[:MAX_REPORTED_PROBLEMS]
        yield from (f"Skipped {problem}." for problem in problems)
        if self.skipped > len(problems):
            yield f"Skipped {self.skipped} lines in all."
        if self.repeated:
            yield f"Lines that repeat an event, and count once: {self.repeated}."


class _SeenSeqs:
    """Each process's `seq` numbers, as runs: an unbroken journal needs one, whatever its size."""

    def __init__(self) -> None:
        self._runs: dict[str, list[list[int]]] = {}
        self._runs_left = MAX_RUNS

    @property
    def missing(self) -> int | None:
        if not self._runs_left:
            return None
        pairs = (pair for runs in self._runs.values() for pair in itertools.pairwise(runs))
        return sum(after[0] - before[1] - 1 for before, after in pairs)

    def add(self, event: SavedEvent) -> bool:
        """Returns whether it is new."""
        seq, runs = event.seq, self._runs.get(event.instance, [])
        if runs and seq == runs[-1][1] + 1:
            runs[-1][1] = seq
            return True
        at = bisect.bisect_right(runs, seq, key=lambda run: run[0])
        if at and seq <= runs[at - 1][1]:
            return False
        if at and seq == runs[at - 1][1] + 1:
            runs[at - 1][1] = seq
        elif self._runs_left:
            self._runs_left -= 1
            self._runs.setdefault(event.instance, runs).insert(at, [seq, seq])
        return True
