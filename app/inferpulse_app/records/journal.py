"""Reads a journal's entries, validated and deduplicated, and counts skipped lines."""

import bisect
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from inferpulse.companion.store.journal_reader import JournalReader
from inferpulse.companion.store.saved_files import FormatError
from inferpulse.schema.catalogue import KINDS
from inferpulse_app.records.files import translate_read_errors
from inferpulse_app.records.schema import Event, Parsed, RequestData, Timeline, parse

MAX_REPORTED_PROBLEMS = 5
MAX_RUNS = 50_000
_REQUEST_FAMILIES = ("request", "prefill", "generation")
_NO_DATA = RequestData()


class JournalEntry(NamedTuple):
    event: Event
    data: RequestData
    timeline: Parsed[Timeline] | None
    raw: dict[str, Any]


def parse_entry(raw: dict[str, Any]) -> JournalEntry:
    """Raises `msgspec.ValidationError`."""
    event = msgspec.convert(raw, Event)
    kind = KINDS.get(event.kind)
    typed = kind is not None and (kind.family in _REQUEST_FAMILIES or kind.name == "cache_trim")
    data = msgspec.convert(event.data, RequestData) if typed else _NO_DATA
    saved = raw.get("timeline")
    return JournalEntry(event, data, None if saved is None else parse(saved, Timeline), raw)


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._reader = JournalReader(path)
        self._reset()

    def __iter__(self) -> Iterator[JournalEntry]:
        self._reset()
        found = False
        with translate_read_errors(self.path):
            for raw in self._reader:
                try:
                    line = parse_entry(raw)
                except msgspec.ValidationError as error:
                    self._mistyped += 1
                    if len(self._problems) < MAX_REPORTED_PROBLEMS:
                        self._problems.append(f"{self.path}, event {raw['seq']}: {error}")
                    continue
                if self._seen.add(line.event):
                    found = True
                    yield line
                else:
                    self.repeated += 1
            if not found:
                why = self._problems[0] if self._problems else f"{self.path} is empty"
                raise FormatError(f"No events could be read. {why}.")

    @property
    def skipped(self) -> int:
        return self._reader.skipped + self._mistyped

    @property
    def missing(self) -> int | None:
        return self._seen.missing

    def warnings(self) -> Iterator[str]:
        problems = [*map(str, self._reader.problems), *self._problems][:MAX_REPORTED_PROBLEMS]
        yield from (f"Skipped {problem}." for problem in problems)
        if self.skipped > len(problems):
            yield f"Skipped {self.skipped} lines in all."
        if self.repeated:
            yield f"Lines that repeat an event, and count once: {self.repeated}."

    def _reset(self) -> None:
        self.repeated = self._mistyped = 0
        self._problems: list[str] = []
        self._seen = _SeenSeqs()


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

    def add(self, event: Event) -> bool:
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
