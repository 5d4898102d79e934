"""What a companion leaves in the node's folder, for one that may have to replace it. It blocks.

A snapshot is its state after some of each worker's facts. Workers keep the later facts and send
them again, so each is counted once. Only this version, run by this user, reads it.
"""

import io
import os
import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.steps.history import StepHistory
from inferpulse.companion.restorable import Restorable

if TYPE_CHECKING:
    from inferpulse.companion.companion import Companion

_FILE = "snapshot"
# It is large, and only `/pulse/trace` reads it.
_STEP_HISTORY = "steps"


def claim_first(folder: Path) -> bool:
    """Returns whether the node has had no companion before this one."""
    try:
        (folder / "companion.started").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def save(companion: "Companion", folder: Path) -> None:
    """Call it between batches of facts. Raises `OSError`."""
    content, parts = io.BytesIO(), _parts(companion)
    places = {id(part): place for place, part in enumerate([*parts, companion.identity])}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            return _STEP_HISTORY if type(value) is StepHistory else places.get(id(value))

    with companion.attribution.mutex, companion.lock:
        unsaved = [] if companion.history is None else companion.history.unsaved()
        state = [part.save() for part in parts], unsaved, companion.errors.counts
        Pickler(content, pickle.HIGHEST_PROTOCOL).dump(state)
    staged = folder / f"{_FILE}.new"
    staged.write_bytes(content.getbuffer())
    staged.replace(folder / _FILE)


def restore(companion: "Companion", folder: Path) -> list[Record]:
    """Returns the requests that had ended, and may not be in history."""
    if not (path := folder / _FILE).exists():
        return []
    parts = _parts(companion)
    by_place = [*parts, companion.identity]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: Any) -> object:
            return StepHistory() if place == _STEP_HISTORY else by_place[place]

    saved, unsaved, errors = Unpickler(io.BytesIO(path.read_bytes())).load()
    for part, values in zip(parts, saved, strict=True):
        part.restore(values)
    companion.errors.counts.update(errors)
    return list(unsaved)


class PublishedFacts:
    """How many of a worker's facts have had their events published. It is kept up to date, so a
    replacement does not give subscribers or the journal those events again."""

    def __init__(self, folder: Path, worker: str) -> None:
        self._path = folder / f"published-{worker}"
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)

    def read(self) -> int:
        return int.from_bytes(os.pread(self._descriptor, 8, 0))

    def write(self, facts: int) -> None:
        os.pwrite(self._descriptor, facts.to_bytes(8), 0)

    def remove(self) -> None:
        os.close(self._descriptor)
        self._path.unlink(missing_ok=True)


def _parts(companion: "Companion") -> list[Restorable]:
    """What refers to one of these is saved with a reference, and not with a copy."""
    return [
        companion,
        companion.bus,
        companion.bus_monitor,
        companion.workers,
        companion.state,
        companion.node_events,
        companion.requests,
        companion.request_metrics,
        companion.attribution,
        companion.hardware,
        companion.hardware.gpus,
        companion.faults,
    ]
