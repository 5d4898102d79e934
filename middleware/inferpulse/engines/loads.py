"""Reports the load of each of an engine's schedulers, and remembers the latest."""

import time
from collections.abc import Sequence

from inferpulse.engines.engine import Engine
from inferpulse.engines.updates import PEER_WAIT_INTERVAL_S, CoreLoad
from inferpulse.schema.engine import Load


class LoadReporter:
    def __init__(self, engine: Engine) -> None:
        self._state = engine._runtime().engine
        self._by_rank: dict[int, CoreLoad] = {}
        self._reported_at: dict[int, float] = {}

    def report(
        self, load: CoreLoad | None, *, rank: int = 0, durations: Sequence[float] | None = None
    ) -> None:
        """`None` is a load that is not known."""
        if load is None:
            self._by_rank.pop(rank, None)
            self._state.lacks_room = False
            self._state.step(Load(), rank, durations)
            return
        self._reported_at[rank], self._by_rank[rank] = time.monotonic(), load
        self._state.lacks_room = load.lacks_room and all(one.lacks_room for one in self._latest())
        self._state.step(Load(load.running, load.waiting, load.kv_usage), rank, durations)

    def keep_only(self, ranks: Sequence[int]) -> None:
        for rank in self._by_rank.keys() - ranks:
            self.report(None, rank=rank, durations=())

    def count_requests(self) -> int | None:
        """Running or waiting, whichever API server sent them."""
        loads = self._latest()
        return sum(load.running + load.waiting for load in loads) if loads else None

    def count_blocked(self) -> int:
        """The requests for which no step is due. How long a grammar takes to compile is up to the
        client who sent it, and how long a peer takes is up to that node."""
        recent = time.monotonic() - 4 * PEER_WAIT_INTERVAL_S
        return sum(
            load.running + load.waiting
            if load.awaits_peer and self._reported_at[rank] > recent
            else load.compiling
            for rank, load in self._by_rank.copy().items()
        )

    def any_transferring(self) -> bool:
        return any(load.transferring for load in self._latest())

    def _latest(self) -> list[CoreLoad]:
        """A copy, since other threads ask too."""
        return list(self._by_rank.values())
