"""Notes on a run, in the table of that name: its setup, its steps, and advice. It blocks."""

import sqlite3
from collections.abc import Sequence
from typing import Literal, NamedTuple

from inferpulse.companion.store.database import insert, number
from inferpulse.companion.store.rows import Label, number_runs

NoteKind = Literal["setup", "steps", "advice"]


class Note(NamedTuple):
    label: Label
    kind: NoteKind
    # In microseconds. A setup's are the run's start, and when that setup was first seen.
    since: int
    until: int
    # As JSON: a `Setup`, a list of `StepTotal`, or a sentence.
    content: str


def add_notes(db: sqlite3.Connection, notes: Sequence[Note]) -> None:
    if notes:
        db.execute(
            "CREATE TABLE IF NOT EXISTS run_notes (kind TEXT, run INT, since INT, until INT, "
            "content TEXT)"
        )
        db.execute(
            "CREATE INDEX IF NOT EXISTS notes_by_kind ON run_notes (kind, run, until, since)"
        )
        runs = number_runs(db, {note.label for note in notes})
        values = ((kind, runs[label], *rest) for label, kind, *rest in notes)
        insert(db, "run_notes (kind, run, since, until, content)", values)


def has_notes(db: sqlite3.Connection) -> bool:
    """A file gets the table with its first note."""
    return bool(number(db, "SELECT 1 FROM sqlite_master WHERE name = 'run_notes'"))
