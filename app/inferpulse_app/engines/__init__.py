"""What the commands need from each engine. One is found by its entry point."""

from typing import Protocol

from inferpulse_app.diagnosis.finding import Finding

ENTRY_POINT_GROUP = "inferpulse.launchers"
DEFAULT_ENGINE = "vllm"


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
    """The default comes first."""
    from importlib import metadata  # slow to load, and most commands need no engine

    entries = list(metadata.entry_points(group=ENTRY_POINT_GROUP))
    entries.sort(key=lambda entry: (entry.name != DEFAULT_ENGINE, entry.name))
    return {entry.name: entry.load() for entry in entries}
