"""The history in this machine's state folder."""

from collections.abc import Iterator
from pathlib import Path

from inferpulse.companion.store.history.folder import FOLDER, HistoryFolder
from inferpulse.companion.store.history.opening import add_folder
from inferpulse.companion.store.incident_summary import format_bytes
from inferpulse.companion.store.query.reader import Reader
from inferpulse.companion.store.query.summary import oldest_at
from inferpulse_app.diagnosis.finding import Finding
from inferpulse_app.exits import CommandError
from inferpulse_app.local_settings import state_folders
from inferpulse_app.sources.history import HistorySource
from inferpulse_app.views import values


def check_history() -> Iterator[Finding]:
    try:
        for folder in state_folders():
            if (folder / FOLDER).is_dir():
                yield from _check_folder(folder)
    except (CommandError, OSError) as error:
        yield Finding("history", "warn", f"not read: {error}")


def _check_folder(state_folder: Path) -> Iterator[Finding]:
    folder = HistoryFolder(state_folder / FOLDER)
    add_folder(reader := Reader(), folder)
    oldest = oldest_at(reader)
    size = format_bytes(sum(path.stat().st_size for path in folder.files("*.sqlite")))
    kept = "no requests" if oldest is None else f"requests from {values.date_and_time(oldest)}"
    yield Finding("history", "ok", f"{folder.path} has {kept}, in {size}")
    yield from (Finding("history", "warn", problem) for problem in reader.problems)
    for path in folder.damaged():
        yield Finding("history", "warn", f"{path} was damaged, and has been set aside")
    for _, (stop, _) in HistorySource([state_folder]).unrecorded_stops():
        yield Finding("history", "warn", f"{stop.node}: {stop.summary} See `inferpulse report`.")
