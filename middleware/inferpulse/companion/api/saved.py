"""Runs a server's queries of its state folder, away from the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, TypeVar

from inferpulse.common.state_dir import open_state_dir
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.history.folder import FOLDER, HistoryFolder
from inferpulse.companion.store.history.opening import add_folder
from inferpulse.companion.store.history.recorder import Recorder
from inferpulse.companion.store.incident_files import IncidentFolder
from inferpulse.companion.store.incident_requests import best_record
from inferpulse.companion.store.query.reader import Reader
from inferpulse.companion.store.query.requests import find
from inferpulse.schema.timeline import Timeline

T = TypeVar("T")
# Each has a thread, so that a lookup by id never waits for a list, nor a list for a sum.
Lane = Literal["lookups", "lists", "sums"]

# For what memory can partly answer, and for what only history can.
QUICK_TIMEOUT_S = 3.0
RANGE_TIMEOUT_S = 60.0
SAVE_TIMEOUT_S = 2.0


class HistoryUnavailable(Exception):
    """Its text is a sentence for the operator."""


class SavedRequests:
    def __init__(
        self, state_dir: Path | None, node: NodeIdentity, history: Recorder | None
    ) -> None:
        """With history off, only the incident files are read."""
        self.history = history
        self._state_dir = state_dir
        self._node = node
        lanes = "lookups", "lists", "sums"
        self._executors = {name: ThreadPoolExecutor(1, f"inferpulse-{name}") for name in lanes}

    async def save(self) -> list[str]:
        """Writes the requests that have ended. Returns the reasons why some may be missing."""
        if self.history is None:
            return []
        try:
            await asyncio.wait_for(asyncio.wrap_future(self.history.save_now()), SAVE_TIMEOUT_S)
        except TimeoutError:
            return ["history is slow to write, so the newest requests may be missing"]
        is_failing = self.history.output.is_failing
        return ["history cannot be written, so the newest requests are missing"] * is_failing

    async def find(self, any_id: str) -> tuple[Timeline | None, list[str]]:
        """The request, and what could not be read."""

        def look_up(reader: Reader) -> tuple[Timeline | None, list[str]]:
            incidents = IncidentFolder(open_state_dir(self._state_dir))
            return best_record(incidents, find(reader, any_id), any_id), reader.problems

        try:
            return await self.run("lookups", look_up, is_quick=True)
        except HistoryUnavailable as error:
            return None, [str(error)]

    async def run(self, lane: Lane, query: Callable[[Reader], T], *, is_quick: bool = False) -> T:
        """Raises `HistoryUnavailable`."""
        timeout = QUICK_TIMEOUT_S if is_quick else RANGE_TIMEOUT_S
        try:
            async with asyncio.timeout(timeout):
                return await asyncio.wrap_future(self._executors[lane].submit(self._run, query))
        except TimeoutError:
            raise HistoryUnavailable(f"history did not answer within {timeout:.0f} s") from None
        except OSError as error:
            raise HistoryUnavailable(f"history cannot be read: {error}") from None

    def _run(self, query: Callable[[Reader], T]) -> T:
        if self.history is None:
            return query(Reader())
        folder = HistoryFolder(open_state_dir(self._state_dir) / FOLDER)
        add_folder(reader := Reader(), folder, self._node)
        result = query(reader)
        self.history.output.found_damaged.extend(reader.damaged)
        return result
