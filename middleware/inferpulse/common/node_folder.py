"""The private folder that a node's processes share. Everything here blocks."""

import fcntl
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from inferpulse.common.processes import is_running, process_key
from inferpulse.common.state_dir import is_open_to_others

# A socket's whole path must fit in 104 bytes on some systems.
MAX_PATH_BYTES = 88
REMOVE_AFTER_S = 60.0


class NodeFolder:
    def __init__(self, supervisor: int, variant: str) -> None:
        """`variant` keeps apart the nodes of one supervisor. Raises `OSError` with the cause."""
        self.path = _create(f"{process_key(supervisor)}-{variant}")
        # Held while we live: it stops both our own clean-up and systemd's from removing the folder.
        self._descriptor = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)
        for other in self.path.parent.iterdir():
            with suppress(OSError, ValueError):
                _remove_if_abandoned(other)

    def close(self) -> None:
        os.close(self._descriptor)


def _create(name: str) -> Path:
    # Memory first: a write to a mapped file can wait for a disk.
    places = ["/dev/shm"]
    with suppress(OSError):  # raised when no temporary folder is writable
        places.append(tempfile.gettempdir())
    problems = []
    for place in dict.fromkeys([*places, "/tmp"]):
        path = Path(place, f"inferpulse-nodes-{os.getuid()}", name)
        try:
            if len(os.fsencode(path)) > MAX_PATH_BYTES:
                raise OSError(f"{path} is too long a path for a socket")
            path.parent.mkdir(mode=0o700, exist_ok=True)
            if path.parent.is_symlink() or is_open_to_others(path.parent):
                raise PermissionError(f"{path.parent} is open to other users")
            path.mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            problems.append(str(error))
        else:
            return path
    raise OSError("; ".join(problems))


def _remove_if_abandoned(path: Path) -> None:
    """A worker cannot know that it is its server's last, so a later server clears up."""
    supervisor = int(path.name.partition("-")[0])
    if time.time() - path.stat().st_mtime < REMOVE_AFTER_S or (
        path.name.startswith(process_key(supervisor)) and is_running(supervisor)
    ):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(path)
    finally:
        os.close(descriptor)
