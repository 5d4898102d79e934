"""The folder that outlives the process, and writing files into it safely. All of it blocks."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def state_dir_candidates(configured: Path | None) -> list[Path]:
    if configured is not None:
        return [configured]
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    candidates = [Path(state_home, "inferpulse")] if os.path.isabs(state_home) else []
    with suppress(OSError):  # raised when no temporary folder is writable
        candidates.append(Path(tempfile.gettempdir(), f"inferpulse-{os.getuid()}"))
    return candidates


def open_state_dir(configured: Path | None) -> Path:
    """Create and return the first usable folder, or raise the last `OSError`."""
    problem = OSError("there is no home folder and no temporary folder")
    for folder in state_dir_candidates(configured):
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if configured is None:
                _check_private(folder)
            return folder
        except OSError as error:
            problem = error
    raise problem


def is_open_to_others(folder: Path) -> bool:
    """Anyone can create a folder of our name in a shared place, and plant a token in it."""
    found = folder.stat()
    return found.st_uid != os.getuid() or bool(found.st_mode & stat.S_IWOTH)


def _check_private(folder: Path) -> None:
    if is_open_to_others(folder):
        raise PermissionError(f"{folder} belongs to another user, or anyone can write to it")
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} is read-only")


@contextmanager
def staged_file(folder: Path, content: bytes) -> Iterator[Path]:
    """A whole 0600 file under a hidden name, for the caller to link or rename into place."""
    descriptor, name = tempfile.mkstemp(dir=folder, prefix=".staged-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
