"""What the commands need from each engine. One is found by its entry point."""

from importlib import metadata
from typing import Protocol

from inferpulse_app.diagnosis.finding import Finding

ENTRY_POINT_GROUP = "inferpulse.launchers"


class Launcher(Protocol):
    """A module or an object. Loading it must not import the engine."""

    # The engine's distribution, whose version `doctor` lists.
    PACKAGE: str

    def launch(self, arguments: list[str]) -> None:
        """Serve until stopped. Raises `click.ClickException` with the cause."""

    def check_installation(self) -> list[Finding]: ...

    async def try_hooks(self) -> list[Finding]:
        """Loads the engine, if it is installed, to see which hooks fit it."""


def launchers() -> dict[str, Launcher]:
    entries = sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name)
    return {entry.name: entry.load() for entry in entries}
