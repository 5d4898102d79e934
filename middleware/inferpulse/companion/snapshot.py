"""What a companion leaves in the node's folder, for one that may have to replace it. It blocks.

A snapshot is its state after some of each worker's facts. Workers keep the later facts and send
them again, so each is counted once. Only this version, run by this user, reads it.
"""

import copyreg
import io
import mmap
import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

from inferpulse.companion.analysis.steps.history import StepHistory
from inferpulse.companion.restorable import Restorable
from inferpulse.companion.store.history.recorder import Unsaved

if TYPE_CHECKING:
    from inferpulse.companion.companion import Companion

_FILE = "snapshot"
_PROTOCOL = pickle.HIGHEST_PROTOCOL


def claim_first(folder: Path) -> bool:
    """Returns whether the node has had no companion before this one."""
    try:
        (folder / "companion.started").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def save(companion: "Companion", folder: Path) -> None:
    """Call it between batches of facts. Raises `OSError`."""
    parts, pickler = _parts(companion), pickle.Pickler(content := io.BytesIO(), _PROTOCOL)
    places = {id(part): place for place, part in enumerate([*parts, companion.identity])}

    def refer_to(part: object) -> tuple[Any, ...]:
        return _part_at, (places[id(part)],)

    pickler.dispatch_table = {
        **copyreg.dispatch_table,
        **{type(part): refer_to for part in (*parts, companion.identity)},
        # It is large, and only `/pulse/trace` reads it.
        StepHistory: lambda _: (StepHistory, ()),
    }
    with companion.attribution.mutex, companion.lock:
        unsaved = None if companion.history is None else companion.history.unsaved()
        pickler.dump(([part.save() for part in parts], unsaved, companion.errors.counts))
    staged = folder / f"{_FILE}.new"
    staged.write_bytes(content.getbuffer())
    staged.replace(folder / _FILE)


def restore(companion: "Companion", folder: Path) -> Unsaved | None:
    """Returns what had ended, and may not be in history."""
    if not (path := folder / _FILE).exists():
        return None
    parts = _parts(companion)
    by_place = [*parts, companion.identity]

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return by_place.__getitem__ if found is _part_at else found

    saved, unsaved, errors = Unpickler(io.BytesIO(path.read_bytes())).load()
    for part, values in zip(parts, saved, strict=True):
        part.restore(values)
    companion.errors.counts.update(errors)
    return cast("Unsaved | None", unsaved)


def _part_at(place: int) -> NoReturn:
    """A name in the snapshot, for which `restore` puts its own companion's parts."""
    raise LookupError(place)


class PublishedFacts:
    """How many of a worker's facts have had their events published. It is kept up to date, so a
    replacement does not give subscribers or the journal those events again."""

    def __init__(self, folder: Path, worker: str) -> None:
        self._path = folder / f"published-{worker}"
        # Mapped, since a system call for each batch would hand the interpreter to other threads.
        with self._path.open("a+b") as file:
            file.write(bytes(8 - file.tell()))
            file.flush()
            self._count = mmap.mmap(file.fileno(), 8)

    def read(self) -> int:
        return int.from_bytes(self._count[:])

    def write(self, facts: int) -> None:
        self._count[:] = facts.to_bytes(8)

    def remove(self) -> None:
        self._count.close()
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
        companion.burn_watch,
        companion.alerts,
        companion.planning.run_log,
        companion.planning.slowdown,
    ]
