"""Joins the run's log and the two watches to the rest of the companion."""

import concurrent.futures
from pathlib import Path
from typing import TYPE_CHECKING

from inferpulse.common.state_dir import open_state_dir
from inferpulse.companion.planning.load import WINDOWS_S, LoadWatch
from inferpulse.companion.planning.run_log import RunLog
from inferpulse.companion.planning.slowdown import SlowdownWatch
from inferpulse.companion.store.history.folder import FOLDER, HistoryFolder
from inferpulse.companion.store.history.opening import add_folder
from inferpulse.companion.store.query.reader import Reader

if TYPE_CHECKING:
    from inferpulse.companion.companion import Companion

_SAVE_TIMEOUT_S = 10.0


class Planning:
    def __init__(self, companion: "Companion") -> None:
        self._companion = companion
        bus, node = companion.bus, companion.identity
        self.slowdown = SlowdownWatch(companion.notices, bus.clock.monotonic, self._earlier_runs)
        parts = companion.workers, companion.hardware, companion.attribution
        self.run_log = RunLog(companion.config, bus, node, *parts, self.slowdown.add)
        self.load_watch = LoadWatch(bus, node, self._folder, self._save, self.run_log.note_advice)

    def tick(self) -> None:
        """Once a second."""
        companion, attribution = self._companion, self._companion.attribution
        if (status := companion.workers.last_status) is None:
            return
        self.run_log.tick()
        if companion.history and (status.engine.hooks == "scheduler" or attribution.ranks.all()):
            self.load_watch.tick(
                status.totals,
                has_targets=status.has_targets or companion.config.gateway is not None,
                wants_advice=companion.bus.clock.monotonic() - attribution.advised_at
                < WINDOWS_S[0],
            )

    def _folder(self) -> Path:
        return open_state_dir(self._companion.config.state_dir) / FOLDER

    def _save(self) -> None:
        self.run_log.end_period()
        if (history := self._companion.history) is not None:
            concurrent.futures.wait([history.save_now()], _SAVE_TIMEOUT_S)

    def _earlier_runs(self) -> Reader:
        reader, node = Reader(), self._companion.identity
        if self._companion.history is not None:
            add_folder(reader, HistoryFolder(self._folder()), node)
        reader.other_ids.add(node.id)
        return reader
