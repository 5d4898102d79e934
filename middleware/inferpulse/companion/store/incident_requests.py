"""Finds a request in the incident files, which keep its events and outlast its row. It blocks."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from inferpulse.companion.store.history.lookups import best_match
from inferpulse.companion.store.history.rows import UNFINISHED, Timeline, mark_unfinished
from inferpulse.companion.store.incident_files import MAX_INCIDENTS, IncidentFolder


class _Ids(msgspec.Struct, gc=False):
    id: str
    client_id: str | None = None
    response_id: str | None = None


class _Requests(msgspec.Struct):
    """All else in the file is skipped, which is much faster than decoding it."""

    requests: list[msgspec.Raw] = []
    host: str | None = None


class IncidentRequests:
    def __init__(self, folder: IncidentFolder) -> None:
        self._folder = folder

    def best_record(self, found: Timeline | None, any_id: str) -> Timeline | None:
        """The better of what history has and what an incident has. Memory has neither."""
        records = []
        for path in self._folder.files():
            with suppress(OSError, ValueError):
                status = path.stat()
                if any_id in _ids_in(path, (status.st_mtime_ns, status.st_size)):
                    records += _timelines(path, any_id)
        best = best_match([found, *records] if found else records, any_id)
        if best is None or best is not found:
            return best
        # The row has the final costs, and an incident has the events up to its own time.
        same = (one.get("events") or [] for one in records if one["id"] == best["id"])
        events: list[Any] = max(same, key=len, default=[])
        omitted = max(best["omitted_events"] - len(events), 0)
        return best | {"events": events, "omitted_events": omitted}


@lru_cache(maxsize=2 * MAX_INCIDENTS)
def _ids_in(path: Path, version: object) -> set[str | None]:
    saved = msgspec.json.decode(path.read_bytes(), type=_Requests).requests
    return {any_id for raw in saved for any_id in _ids_of(raw)}


def _timelines(path: Path, any_id: str) -> list[Timeline]:
    incident, found = msgspec.json.decode(path.read_bytes(), type=_Requests), []
    for raw in incident.requests:
        if any_id in _ids_of(raw):
            # The first release named only the host.
            one = {"node": incident.host, **msgspec.json.decode(raw, type=dict[str, Any])}
            is_marked = one.get("outcome") is not None or UNFINISHED in one
            found.append(one if is_marked else mark_unfinished(one))
    return found


def _ids_of(raw: msgspec.Raw) -> tuple[str | None, ...]:
    return msgspec.structs.astuple(msgspec.json.decode(raw, type=_Ids))
