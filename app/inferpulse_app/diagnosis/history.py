"""The history in this machine's state folder."""

from collections.abc import Iterator
from pathlib import Path

from inferpulse.companion.store.history.folder import FOLDER, HistoryFolder
from inferpulse.companion.store.history.reader import Reader
from inferpulse.companion.store.incident_summary import format_bytes
from inferpulse_app.diagnosis.finding import Finding
from inferpulse_app.exits import CommandError
from inferpulse_app.local_settings import state_folders
from inferpulse_app.sources.saved import SavedSource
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
    reader = Reader(folder)
    oldest_at = reader.oldest_at()
    size = format_bytes(sum(path.stat().st_size for path in folder.files("*.sqlite")))
    kept = (
        "no requests" if oldest_at is None else f"requests from {values.date_and_time(oldest_at)}"
    )
    yield Finding("history", "ok", f"{folder.path} has {kept}, in {size}")
    yield from (Finding("history", "warn", problem) for problem in reader.problems)
    for path in folder.damaged():
        yield Finding("history", "warn", f"{path} was damaged, and has been set aside")
    for stop, _ in SavedSource(state_folder).unrecorded_stops():
        yield Finding("history", "warn", f"{stop.node}: {stop.summary} See `inferpulse report`.")
