"""Runs a server's queries of its state folder, away from the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from inferpulse.common.state_dir import open_state_dir
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.history import lookups
from inferpulse.companion.store.history.database import DamagedFile
from inferpulse.companion.store.history.folder import FOLDER, HistoryFolder
from inferpulse.companion.store.history.reader import Reader
from inferpulse.companion.store.history.rows import Timeline
from inferpulse.companion.store.incident_files import IncidentFolder
from inferpulse.companion.store.incident_requests import IncidentRequests

T = TypeVar("T")

# For what a screen repeats or a lookup by id, and for a range of time.
QUICK_TIMEOUT_S = 3.0
RANGE_TIMEOUT_S = 60.0


class HistoryUnavailable(Exception):
    """Its text is a sentence for the operator."""


class Queries:
    def __init__(
        self,
        state_dir: Path | None,
        node: NodeIdentity,
        on_damage: Callable[[DamagedFile], None] | None,
    ) -> None:
        """Without `on_damage` history is off, and only the incident files are read."""
        self.enabled = on_damage is not None
        self._state_dir = state_dir
        self._node = node
        self._on_damage = on_damage
        # Apart, so that a lookup never waits for a long scan. Neither is the app's to fill.
        self._quick = ThreadPoolExecutor(1, "inferpulse-lookup")
        self._ranges = ThreadPoolExecutor(1, "inferpulse-query")

    async def find(self, any_id: str) -> tuple[Timeline | None, list[str]]:
        """The request, and what could not be read."""
        try:
            return await self.run(self._find, any_id, is_quick=True)
        except HistoryUnavailable as error:
            return None, [str(error)]

    async def run(self, query: Callable[..., T], *arguments: Any, is_quick: bool = False) -> T:
        """`query` gets a reader, and then the arguments. Raises `HistoryUnavailable`."""
        executor, timeout = self._ranges, RANGE_TIMEOUT_S
        if is_quick:
            executor, timeout = self._quick, QUICK_TIMEOUT_S
        try:
            async with asyncio.timeout(timeout):
                return await asyncio.wrap_future(executor.submit(self._run, query, *arguments))
        except TimeoutError:
            raise HistoryUnavailable(f"history did not answer within {timeout:.0f} s") from None
        except OSError as error:
            raise HistoryUnavailable(f"history cannot be read: {error}") from None

    def _run(self, query: Callable[..., T], *arguments: Any) -> T:
        folder = HistoryFolder(open_state_dir(self._state_dir) / FOLDER)
        reader = Reader(folder, self._node)
        result = query(reader, *arguments)
        if self._on_damage is not None:
            for damage in reader.damaged:
                self._on_damage(damage)
        return result

    def _find(self, reader: Reader, any_id: str) -> tuple[Timeline | None, list[str]]:
        found = lookups.find(reader, any_id) if self.enabled else None
        incidents = IncidentRequests(IncidentFolder(reader.folder.path.parent))
        return incidents.best_record(found, any_id), reader.problems if self.enabled else []
