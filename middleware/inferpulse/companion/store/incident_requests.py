"""Finds a request in the incident files, which keep its events and outlast its row. It blocks."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec

from inferpulse.companion.store.incident_files import MAX_INCIDENTS, IncidentFolder
from inferpulse.companion.store.query.requests import best_first
from inferpulse.schema.text import kept_forms
from inferpulse.schema.timeline import Timeline


class _Ids(msgspec.Struct, gc=False):
    id: str
    client_id: str | None = None
    response_id: str | None = None


class _Requests(msgspec.Struct):
    """All else in the file is skipped, which is much faster than decoding it."""

    requests: list[msgspec.Raw] = []
    host: str | None = None


def best_record(folder: IncidentFolder, found: Timeline | None, any_id: str) -> Timeline | None:
    """The better of what history has and what an incident has. Memory has neither."""
    records, forms = [], kept_forms(any_id)
    for path in folder.files():
        with suppress(OSError, ValueError):
            status = path.stat()
            if not forms.isdisjoint(_ids_in(path, (status.st_mtime_ns, status.st_size))):
                records += _timelines(path, forms)
    best = next(iter(best_first([found, *records] if found else records, any_id)), None)
    if best is not None and best is found:
        # The row has the final costs, and an incident has the events up to its own time.
        same = (one.events or [] for one in records if one.id == best.id)
        best.events = max(same, key=len, default=[])
        best.omitted_events = max((best.omitted_events or 0) - len(best.events), 0)
    return best


@lru_cache(maxsize=2 * MAX_INCIDENTS)
def _ids_in(path: Path, version: object) -> set[str | None]:
    saved = msgspec.json.decode(path.read_bytes(), type=_Requests).requests
    return {any_id for raw in saved for any_id in _ids_of(raw)}


def _timelines(path: Path, ids: set[str]) -> list[Timeline]:
    incident = msgspec.json.decode(path.read_bytes(), type=_Requests)
    named = (raw for raw in incident.requests if not ids.isdisjoint(_ids_of(raw)))
    found = [msgspec.json.decode(raw, type=Timeline) for raw in named]
    for one in found:
        one.node = one.node or incident.host  # the first release named only the host
        if one.outcome is None and not one.unfinished:
            one.mark_unfinished()
    return found


def _ids_of(raw: msgspec.Raw) -> tuple[str | None, ...]:
    return msgspec.structs.astuple(msgspec.json.decode(raw, type=_Ids))
