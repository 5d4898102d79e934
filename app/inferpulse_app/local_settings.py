"""What the commands take from this machine's settings and state folder. Nothing is created."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from inferpulse.common.state_dir import is_open_to_others, state_dir_candidates
from inferpulse.parsing import values
from inferpulse.parsing.environment import PREFIX, read_environment
from inferpulse_app.exits import CommandError, Exit

# Each one's parser and default, as in `Config`, which is slow to load.
SETTINGS: dict[str, tuple[Callable[[object], object], object]] = {
    "state_dir": (values.parse_folder, None),
    "admin_token": (values.parse_token, None),
    "pulse_path": (values.parse_route, "/pulse"),
}


def setting(name: str) -> Any:
    """One setting alone, so that a bad value for another cannot stop a command."""
    (parse, default), text = SETTINGS[name], read_environment().get(name)
    if text is None or (default is None and values.is_none(text)):
        return default
    try:
        return parse(text)
    except ValueError as error:
        message = f"Bad value for {PREFIX}{name.upper()}: expected {error}."
        raise CommandError(Exit.USAGE, message) from None


def state_folders() -> list[Path]:
    """Where a server of this user keeps its state, in the order that it tries them."""
    configured = setting("state_dir")
    return [f for f in state_dir_candidates(configured) if configured or not _is_untrusted(f)]


def _is_untrusted(folder: Path) -> bool:
    """Anyone can create a folder of our name in a shared place. A server would not use it."""
    with suppress(OSError):
        return is_open_to_others(folder)
    return False
