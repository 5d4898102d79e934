"""Memory for each of 5,000 open streams, and the cost of a chunk with that many and with 500."""

import asyncio
import gc
import statistics
import sys
import time
from collections import defaultdict

from benchmarks.report import row, target
from benchmarks.rounds import resident_bytes, serve_rounds, variant_processes
from benchmarks.variants import VARIANTS, call, create_app

MANY, FEW = 5000, 500
ROUNDS = 4
# The same for both, since some of the work is by the second. 5,000 streams then fill half a core.
STEPS, STEP_S = 30, 0.2
WARM_UP_CHUNKS = 4
# So that one process holds all that is added.
OURS = "inferpulse, on a thread"


class Pace:
    """Lets every stream send one chunk at each step, as an engine does."""

    def __init__(self) -> None:
        self._waiting: list[asyncio.Future[None]] = []

    def __call__(self) -> asyncio.Future[None]:
        self._waiting.append(asyncio.get_running_loop().create_future())
        return self._waiting[-1]

    async def step(self, streams: int) -> None:
        while len(self._waiting) < streams:  # noqa: ASYNC110 - a turn of the loop, not a wait
            await asyncio.sleep(0)
        waiting, self._waiting = self._waiting, []
        for stream in waiting:
            stream.set_result(None)


def run_variant(name: str) -> None:
    pace = Pace()
    app = create_app(pace)
    VARIANTS[name](app, "")

    async def measure(streams: int, steps: int) -> tuple[float, float]:
        """Bytes for each open stream, and CPU seconds for each chunk."""
        gc.collect()
        before = resident_bytes()
        chunks = WARM_UP_CHUNKS + steps + 1
        calls = [asyncio.create_task(call(app, chunks)) for _ in range(streams)]
        for _ in range(WARM_UP_CHUNKS):
            await pace.step(streams)
        gc.collect()  # or the opening would decide whether a full collection falls in the round
        began, started = time.process_time(), time.monotonic()
        for step in range(steps):
            await asyncio.sleep(started + step * STEP_S - time.monotonic())
            await pace.step(streams)
        took, held = time.process_time() - began, resident_bytes() - before
        await pace.step(streams)
        await asyncio.gather(*calls)
        return held / streams, took / (streams * steps)

    with asyncio.Runner() as runner:
        serve_rounds(lambda *values: runner.run(measure(*values)))


def run() -> None:
    costs: dict[tuple[str, int], list[float]] = defaultdict(list)
    with variant_processes(__name__, ["bare", OURS]) as rounds:
        sizes = {}
        for name, run_round in rounds.items():
            run_round(10, 1)
            # Only the first time, since freed memory is used again.
            sizes[name] = run_round(MANY, STEPS)[0]
        for _ in range(ROUNDS):
            for streams in (FEW, MANY):
                for name, run_round in rounds.items():
                    costs[name, streams].append(run_round(streams, STEPS)[1])

    def median(name: str, streams: int) -> float:
        return statistics.median(costs[name, streams])

    added = {n: median(OURS, n) - median("bare", n) for n in (FEW, MANY)}
    row("the bare app, for each stream", f"{sizes['bare'] / 1e3:.1f} KB")
    target("added to each stream", (sizes[OURS] - sizes["bare"]) / 1e3, 12, " KB")
    for streams in (FEW, MANY):
        bare = median("bare", streams) * 1e6
        row(
            f"added to a chunk, {streams} streams", f"{added[streams] * 1e6:.2f} µs (to {bare:.2f})"
        )
    target(f"added at {MANY} / at {FEW}", added[MANY] / added[FEW], 1.1)


if __name__ == "__main__":
    run_variant(*sys.argv[1:])
