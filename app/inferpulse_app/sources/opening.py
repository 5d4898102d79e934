"""Chooses where a command's answer comes from: nodes, files, or both."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from inferpulse_app.client.replicas import Replica, none_answered
from inferpulse_app.exits import CommandError, Exit
from inferpulse_app.local_settings import setting, state_folders
from inferpulse_app.records.files import holds_history, incident_at, state_folders_in
from inferpulse_app.sources.group import SourceGroup
from inferpulse_app.sources.history import HistorySource
from inferpulse_app.sources.saved import SavedSource

T = TypeVar("T")
Work = Callable[[SourceGroup], Awaitable[T]]


class Location(NamedTuple):
    """As the options gave it."""

    urls: tuple[str, ...] = ()
    token_file: Path | None = None
    files: tuple[Path, ...] = ()

    def ask(
        self, work: Work[T], hint: str, *, every_incident: bool = False
    ) -> tuple[T, SourceGroup]:
        """`hint` says how to read a state folder, for when every node is down. A folder of
        incidents stands for its newest, unless it is to stand for every one."""
        saved = _open_files(self.files, every_incident=every_incident)
        if saved and not self.urls:
            return ask_saved(saved, work)
        return asyncio.run(self._ask_nodes(saved, work, hint))

    async def _ask_nodes(
        self, saved: list[SavedSource], work: Work[T], hint: str
    ) -> tuple[T, SourceGroup]:
        from inferpulse_app.client.fleet import Fleet  # aiohttp is slow to load

        async with Fleet(self.urls, self.token_file) as fleet:
            replicas = await fleet.identify_all()
            if saved or any(one.state for one in replicas):
                group = SourceGroup(replicas, saved)
            else:
                group = _local_history(replicas, hint, was_named=bool(self.urls))
            return await work(group), group


def ask_saved(saved: Sequence[SavedSource], work: Work[T]) -> tuple[T, SourceGroup]:
    async def run(group: SourceGroup) -> tuple[T, SourceGroup]:
        return await work(group), group

    return asyncio.run(run(SourceGroup(saved=saved)))


def _open_files(paths: Sequence[Path], *, every_incident: bool) -> list[SavedSource]:
    history, journals, incidents, problems = list[Path](), list[Path](), list[Path](), list[str]()
    for path in dict.fromkeys(paths):
        found = [path] if holds_history(path) else []
        found += state_folders_in(path, problems) if path.is_dir() else []
        if found:
            history += found
        elif (incident := incident_at(path)) is None:
            journals.append(path)
        elif every_incident and incident != path:
            history.append(path)
        else:
            incidents.append(incident)
    saved: list[SavedSource] = []
    if history:
        saved.append(HistorySource(list(dict.fromkeys(history)), problems))
    if journals or incidents:
        from inferpulse_app.sources import recordings  # the events' catalogue is slow to load

        saved += [recordings.JournalSource(journals)] if journals else []
        saved += [recordings.IncidentSource(incidents)] if incidents else []
    return saved


def _local_history(replicas: Sequence[Replica], hint: str, *, was_named: bool) -> SourceGroup:
    """This machine's history says nothing of a node on another."""
    error = none_answered(replicas)
    is_down_here = all(
        one.client.address.is_loopback and one.failure and one.failure.connection_refused
        for one in replicas
    )
    folders = [folder for folder in state_folders() if is_down_here and holds_history(folder)]
    if not folders:
        is_down = error.code is Exit.NO_NODE and any(one.is_down for one in replicas)
        raise CommandError(error.code, f"{error.message} {hint}") if is_down else error
    # A named port may be another server's, or a tunnel's, so a script must be able to tell.
    is_guess = was_named and setting("state_dir") is None
    down = CommandError(error.code if is_guess else Exit.OK, error.message)
    return SourceGroup(saved=[HistorySource(folders)], down=down)
