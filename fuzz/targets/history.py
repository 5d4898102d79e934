"""A history file with some bytes changed: every query answers, and a server can write again."""

import functools
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from fuzz.targets import take_header, with_header
from inferpulse.companion.store.history.folder import HistoryFolder
from inferpulse.companion.store.history.migration import migrate
from inferpulse.companion.store.history.recovery import record_unclean_stops
from inferpulse.companion.store.incident_files import IncidentFolder
from inferpulse.companion.store.query.selection import Search, Selection
from inferpulse.companion.store.query.summary import trend
from tests.history.saved import NOON, SavedHistory, save, timeline

# Three bytes are one change: where, and to what.
MAX_INPUT_BYTES = 4 + 3 * 12
_FIXTURE = Path(__file__).parents[2] / "tests/export/fixtures/format-1-history"
# Another value there means a later format, which is left alone and is no damage.
_VERSIONS = (18, 63)
_FILES = sorted(path.name for path in _FIXTURE.glob("*.sqlite"))


def seeds() -> Iterator[bytes]:
    for number in range(2 * len(_FILES)):
        yield with_header(bytes(range(40, 58)), number // 2, number % 2)


def check(data: bytes) -> None:
    header, changes = take_header(data)
    with tempfile.TemporaryDirectory() as state:
        original = Path(_migrated().name, "history") if header[1] % 2 else _FIXTURE
        folder = HistoryFolder(shutil.copytree(original, Path(state, "history")))
        _change(folder.path / _FILES[header[0] % len(_FILES)], changes)
        list(_answers(SavedHistory(Path(state))))
        _write_on(folder)


@functools.cache
def _migrated() -> tempfile.TemporaryDirectory[str]:
    state = tempfile.TemporaryDirectory()
    folder = HistoryFolder(shutil.copytree(_FIXTURE, Path(state.name, "history")))
    record_unclean_stops(folder, IncidentFolder(Path(state.name)))
    migrate(folder, threading.Event(), print)
    return state


def _change(path: Path, changes: bytes) -> None:
    content = bytearray(path.read_bytes())
    used = [at for at, value in enumerate(content) if value and at not in _VERSIONS]
    for at in range(0, len(changes) - 2, 3):
        content[used[int.from_bytes(changes[at : at + 2]) % len(used)]] = changes[at + 2]
    path.write_bytes(content)


def _answers(saved: SavedHistory) -> Iterator[object]:
    recent = Selection(since=NOON + 70, until=NOON * 2)
    yield saved.find("chat-1"), saved.find("caller-300"), saved.unclean_stops()
    yield saved.requests(Search(limit=200)), saved.requests(Search(limit=5, slowest_first=True))
    yield saved.usage(Selection()), saved.usage(recent, "day", "model"), saved.summary(Selection())
    yield saved.ask(trend, recent)


def _write_on(folder: HistoryFolder) -> None:
    """With so little room that every file is deleted or set aside."""
    state, rows = folder.path.parent, [timeline() for _ in range(101)]
    record_unclean_stops(folder, IncidentFolder(state))
    save(state, rows, name="next", max_bytes=2**16, batch=100)
    assert SavedHistory(state).find(rows[-1]["id"]) is not None
