"""The folder of incident files. Everything here blocks."""

import itertools
import time
import zlib
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from inferpulse.common.state_dir import staged_file
from inferpulse.companion.store.saved_files import FormatError, open_text

FORMAT = "inferpulse-incident"
VERSION = 1
MAX_INCIDENTS = 20
MAX_REQUESTS = 256
MAX_EVENTS = 500
MAX_INCIDENT_CHARS = 256 * 1024 * 1024
_REPORTED_MARK = ".reported"


def incident_id(unix_time: float, instance: str, taken: Container[object] = ()) -> str:
    """Its time is in whole seconds, so a second incident within one takes the next that is free."""
    times = (time.gmtime(unix_time + later) for later in itertools.count())
    ids = (f"{time.strftime('%Y%m%dT%H%M%SZ', one)}-{instance}" for one in times)
    return next(one for one in ids if one not in taken)


def read_incident(path: Path) -> dict[str, Any]:
    """Raises `OSError`, or `FormatError` with the cause."""
    try:
        with open_text(path) as file:
            incident = msgspec.json.decode(file.read(MAX_INCIDENT_CHARS))
    except (ValueError, RecursionError, EOFError, zlib.error) as error:
        raise FormatError(f"{path} is not a whole incident file: {error}") from None
    if not isinstance(incident, dict) or incident.get("format") != FORMAT:
        raise FormatError(f"{path} is not an incident file: it has no format {FORMAT!r}.")
    if type(incident.get("v")) is not int:
        raise FormatError(f"{path} is not an incident file: its `v` is not a whole number.")
    if incident["v"] != VERSION:
        raise FormatError(f"{path} has format {incident.get('v')!r}; this release reads {VERSION}.")
    return incident


class IncidentFolder:
    def __init__(self, state_folder: Path) -> None:
        self.path = state_folder / "incidents"

    def files(self) -> list[Path]:
        """Oldest first: a name starts with its time."""
        return sorted(self.path.glob("incident-*.json"))

    def read_all(self) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Oldest first, less those that cannot be read."""
        for path in self.files():
            with suppress(OSError, FormatError):
                yield path, read_incident(path)

    def write(self, incident: dict[str, Any]) -> Path:
        self.path.mkdir(mode=0o700, exist_ok=True)
        target = self.path / f"incident-{incident['id']}.json"
        content = msgspec.json.encode({"format": FORMAT, "v": VERSION, **incident})
        with staged_file(self.path, content + b"\n") as staged:
            staged.replace(target)
        for old in [path for path in self.files() if path != target][: 1 - MAX_INCIDENTS]:
            old.unlink(missing_ok=True)
        return target

    def take_unreported(self) -> list[Path]:
        """Those that no start-up has reported yet."""
        mark, last = self.path / _REPORTED_MARK, ""
        with suppress(OSError):
            last = mark.read_text(errors="replace")
        unreported = [path for path in self.files() if path.name > last]
        if unreported:
            with suppress(OSError):
                mark.write_text(unreported[-1].name)
        return unreported
