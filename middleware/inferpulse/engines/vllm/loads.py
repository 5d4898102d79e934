"""Reports the load of each engine core, and remembers the latest."""

from collections.abc import Sequence

from inferpulse.engines import Engine


class LoadReporter:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._requests_by_rank: dict[int, int] = {}

    def report(
        self,
        running: int | None,
        waiting: int | None,
        kv_usage: float | None,
        *,
        rank: int = 0,
        durations: Sequence[float] | None = None,
    ) -> None:
        if running is None or waiting is None:
            self._requests_by_rank.pop(rank, None)
        else:
            self._requests_by_rank[rank] = running + waiting
        self._engine.step(
            running=running, waiting=waiting, kv_usage=kv_usage, rank=rank, durations=durations
        )

    def count_requests(self) -> int | None:
        """Running or waiting, whichever API server sent them."""
        return sum(self._requests_by_rank.values()) if self._requests_by_rank else None
