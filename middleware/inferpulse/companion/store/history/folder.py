"""The files in the history folder, and the lock that guards changes to their set. It blocks."""

import fcntl
import fnmatch
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

FOLDER = "history"
# The kinds of segment, with which their names begin.
SERVED, REFUSED = "requests", "refused"
_DAMAGED = ".damaged-"
_LOCK_WAIT_S = 2.0
_LOCK_POLL_S = 0.02


class HistoryFolder:
    """A segment is a file of rows. One process at a time writes it, until it is full."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # The usage of the segments that have been deleted.
        self.totals = path / "totals.sqlite"

    def make(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def segments(self, kind: str | None = None) -> list[Path]:
        """Of each kind, the oldest first: a name has its time."""
        found = (path for path in self.files("*.sqlite") if path != self.totals)
        return [path for path in found if kind in (None, kind_of(path.name))]

    def segment(self, name: str) -> Path:
        return self.path / Path(name).name

    def files(self, pattern: str) -> list[Path]:
        # Listed and not globbed: a folder that we may not read must not pass for an empty one.
        with suppress(FileNotFoundError, NotADirectoryError):
            return sorted(map(self.path.joinpath, fnmatch.filter(os.listdir(self.path), pattern)))
        return []

    def new_segment(self, kind: str) -> Path:
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        return self.path / f"{kind}-{stamp}-{secrets.token_hex(4)}.sqlite"

    def damaged(self) -> list[Path]:
        return self.files(f"*.sqlite{_DAMAGED}????????")

    def set_aside(self, path: Path) -> Path:
        target = path.with_name(f"{path.name}{_DAMAGED}{secrets.token_hex(4)}")
        path.rename(target)
        with suppress(FileNotFoundError):
            Path(f"{path}-journal").rename(f"{target}-journal")
        return target

    @contextmanager
    def locked(self, name: str = "lock") -> Iterator[None]:
        """For taking over, deleting or setting aside a file. Raises `OSError`."""
        descriptor = os.open(self.path / name, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            deadline = time.monotonic() + _LOCK_WAIT_S
            while not try_lock(descriptor, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"another process holds {self.path / name}")
                time.sleep(_LOCK_POLL_S)
            try:
                yield
            finally:  # closing is not enough if the process has forked meanwhile
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        finally:
            os.close(descriptor)


def kind_of(segment: str) -> str:
    return REFUSED if segment.startswith(REFUSED) else SERVED


def try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
