"""Tells a journal, an incident and history apart by content, and opens an incident."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from inferpulse.companion.store.incident_files import FORMAT, read_incident
from inferpulse.companion.store.journal_reader import MAX_DEPTH, is_too_deep
from inferpulse.companion.store.saved_files import FormatError, open_text
from inferpulse.schema.timeline import SavedEvent
from inferpulse_app.exits import CommandError, Exit
from inferpulse_app.records.schema import Incident, Parsed, parse

# How many levels below a folder its state folders are looked for.
MAX_DEPTH_OF_FOLDERS = 4
_BLOCK_CHARS = 2**20
_SQLITE_MARK = b"SQLite format 3\0"
_INCIDENT_MARK = re.compile(rf'"format"\s*:\s*"{FORMAT}"')


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise CommandError(Exit.BAD_FILE, str(error)) from None
    except (EOFError, zlib.error):
        raise CommandError(
            Exit.BAD_FILE, f"{path} has gzip data that is cut short or damaged."
        ) from None
    except OSError as error:
        message = f"Cannot read {error.filename or path}: {error.strerror or error}."
        raise CommandError(Exit.BAD_FILE, message) from None


def incident_at(path: Path) -> Path | None:
    """The incident that `path` stands for, or `None` for a journal."""
    with translate_read_errors(path):
        path.stat()
        if path.is_dir():
            if any(".jsonl" in entry.name for entry in path.iterdir()):
                return None
            if found := incident_files([path, path / "incidents"]):
                return found[-1]
            raise FormatError(f"{path} holds no journal (*.jsonl), no history and no incident.")
        if not path.is_file():
            raise FormatError(f"{path} is a pipe or a device. Save it to a file first.")
        return path if _holds_incident(path) else None


def holds_history(path: Path) -> bool:
    """Whether it is a state folder with history, a history folder, or one history file. A state
    folder is one also if a journal is kept in it."""
    with translate_read_errors(path), suppress(FileNotFoundError, NotADirectoryError):
        if path.is_dir():
            return _has_history(path)
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(len(_SQLITE_MARK))
            # By its name too, so that a damaged one is reported as what it is.
            return start == _SQLITE_MARK or ".sqlite" in path.suffixes
    return False


def state_folders_in(folder: Path, problems: list[str], depth: int = 1) -> list[Path]:
    """The folders below it that hold history. One that cannot be listed may, so it is a problem."""
    found = []
    try:
        # A volume's `lost+found` is only for root to read.
        inner = [p for p in folder.iterdir() if p.name not in ("history", "lost+found")]
        for path in sorted(filter(Path.is_dir, inner)):
            if os.access(path, os.R_OK | os.X_OK) and _has_history(path):
                found.append(path)
            if depth < MAX_DEPTH_OF_FOLDERS:
                found += state_folders_in(path, problems, depth + 1)
    except OSError as error:
        problems.append(f"Cannot read {error.filename or folder}: {error.strerror or error}")
    return found


def load_incident(path: Path) -> Parsed[Incident]:
    with translate_read_errors(path):
        raw = read_incident(path)
        if is_too_deep(raw):
            raise FormatError(f"{path} is damaged: it is nested more than {MAX_DEPTH} levels deep.")
        try:
            return parse(raw, Incident)
        except msgspec.ValidationError as error:
            raise FormatError(f"{path} is a damaged incident file: {error}.") from None


def incident_files(folders: list[Path]) -> list[Path]:
    """Oldest first: a name starts with its time."""
    found: list[Path] = []
    for folder in folders:
        # Listed and not globbed: a folder that we may not read must not pass for an empty one.
        with translate_read_errors(folder), suppress(FileNotFoundError, NotADirectoryError):
            found += (path for path in folder.iterdir() if path.match("incident-*.json*"))
    return sorted(found, key=lambda path: path.name)


def _has_history(folder: Path) -> bool:
    names = os.listdir(folder)
    is_ours = re.compile(r"(requests-|refused-|totals\.).*sqlite").match
    return any(map(is_ours, names)) or (folder / "history").is_dir()


def _holds_incident(path: Path) -> bool:
    # A damaged file is left to the journal's reader, which says where the damage is.
    with suppress(EOFError, zlib.error, UnicodeError), open_text(path) as file:
        text = file.readline(_BLOCK_CHARS)
        with suppress(ValueError, RecursionError):
            msgspec.json.decode(text, type=SavedEvent)
            return False
        # The mark comes first, unless a tool has sorted the keys.
        while not _INCIDENT_MARK.search(text):
            if not (block := file.read(_BLOCK_CHARS)):
                return False
            text = text[-100:] + block
        return True
    return False
