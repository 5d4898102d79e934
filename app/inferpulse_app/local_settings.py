"""What the commands take from this machine's settings and state folder. Nothing is created."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from inferpulse import Config
from inferpulse.common.state_dir import is_open_to_others, state_dir_candidates
from inferpulse.config.base import PREFIX, read_environment
from inferpulse_app.exits import CommandError, Exit


def setting(name: str) -> Any:
    """One setting alone, so that a bad value for another cannot stop a command."""
    field = Config.model_fields[name]
    if (text := read_environment().get(name)) is None:
        return field.default
    try:
        return TypeAdapter(field.rebuild_annotation()).validate_python(text)
    except ValidationError as error:
        expected = error.errors()[0]["msg"].removeprefix("Value error, ")
        message = f"Bad value for {PREFIX}{name.upper()}: expected {expected}."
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
