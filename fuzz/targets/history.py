"""A history file with some bytes changed: every query answers, and a server can write again."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fuzz.targets import take_header, with_header
from inferpulse.companion.analysis.requests.search import Search, Selection
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.history.folder import HistoryFolder
from inferpulse.companion.store.history.offline import SavedHistory
from inferpulse.companion.store.history.reader import Reader
from inferpulse.companion.store.history.recovery import record_unclean_stops
from inferpulse.companion.store.history.rows import row_from
from inferpulse.companion.store.history.runs import RunFile
from inferpulse.companion.store.history.trend import read_trend
from inferpulse.companion.store.history.writer import Writer
from inferpulse.companion.store.incident_files import IncidentFolder
from tests.history.saved import NOON, timeline

# Three bytes are one change: where, and to what.
MAX_INPUT_BYTES = 4 + 3 * 12
_FIXTURE = Path(__file__).parents[2] / "tests/export/fixtures/format-1-history"
# Another value there means a later format, which is left alone and is no damage.
_VERSIONS = (18, 63)
_FILES = sorted(path.name for path in _FIXTURE.glob("*.sqlite"))


def seeds() -> Iterator[bytes]:
    return (with_header(bytes(range(40, 58)), number) for number in range(len(_FILES)))


def check(data: bytes) -> None:
    header, changes = take_header(data)
    with tempfile.TemporaryDirectory() as state:
        folder = HistoryFolder(shutil.copytree(_FIXTURE, Path(state, "history")))
        _change(folder.path / _FILES[header[0] % len(_FILES)], changes)
        msgspec.json.encode(list(_answers(folder)))
        _write_on(folder)


def _change(path: Path, changes: bytes) -> None:
    content = bytearray(path.read_bytes())
    used = [at for at, value in enumerate(content) if value and at not in _VERSIONS]
    for at in range(0, len(changes) - 2, 3):
        content[used[int.from_bytes(changes[at : at + 2]) % len(used)]] = changes[at + 2]
    path.write_bytes(content)


def _answers(folder: HistoryFolder) -> Iterator[object]:
    saved, recent = SavedHistory(folder.path), Selection(since=NOON + 70, until=NOON * 2)
    yield saved.find("chat-1"), saved.find("caller-300"), saved.unclean_stops()
    yield saved.requests(Search(limit=200)), saved.requests(Search(limit=5, slowest_first=True))
    yield saved.usage(Selection()), saved.usage(recent), saved.summary(Selection())
    yield read_trend(Reader(folder), recent)


def _write_on(folder: HistoryFolder) -> None:
    """With so little room that every file is deleted or set aside."""
    record_unclean_stops(folder, IncidentFolder(folder.path.parent))
    run_file, last = RunFile(NodeIdentity("next", "0000beef"), "0000beef", 1), timeline()
    writer = Writer(folder, run_file, 2**16)
    for timelines in ([timeline() for _ in range(100)], [last]):
        writer.write([row_from(one, "", 0) for one in timelines], {}, [], [])
    run_file.remove()
    assert SavedHistory(folder.path).find(last["id"]) is not None
