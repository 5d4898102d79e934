"""Reports the load of each of an engine's schedulers, and remembers the latest."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from inferpulse.engines.engine import Engine

PEER_WAIT_INTERVAL_S = 0.5


class CoreLoad(NamedTuple):
    running: int
    waiting: int
    kv_usage: float
    # Of those waiting, the ones whose grammar is being compiled. Counted while none runs.
    compiling: int = 0
    # A connector is not done with requests that have ended, as on a prefill node.
    transferring: bool = False
    # It has no step to run, as its requests wait for another node's prefill or decode. It says so
    # again at least every `PEER_WAIT_INTERVAL_S`, for as long as its loop turns.
    awaits_peer: bool = False


class LoadReporter:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._by_rank: dict[int, CoreLoad] = {}
        self._reported_at: dict[int, float] = {}

    def report(
        self, load: CoreLoad | None, *, rank: int = 0, durations: Sequence[float] | None = None
    ) -> None:
        """`None` is a load that is not known."""
        if load is None:
            self._by_rank.pop(rank, None)
            self._engine.step(rank=rank, durations=durations)
            return
        self._reported_at[rank], self._by_rank[rank] = time.monotonic(), load
        self._engine.step(
            running=load.running,
            waiting=load.waiting,
            kv_usage=load.kv_usage,
            rank=rank,
            durations=durations,
        )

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
