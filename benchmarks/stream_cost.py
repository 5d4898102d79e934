"""CPU that a 256-chunk stream adds to the serving process, background threads included."""

import asyncio
import operator
import statistics
import sys
import time
from collections import defaultdict

from benchmarks.report import row, target
from benchmarks.rounds import serve_rounds, variant_processes
from benchmarks.sink import sink
from benchmarks.variants import VARIANTS, call, create_app

# Two processes of the same code can differ by a fifth for as long as they live.
PROCESSES = 8
ROUNDS = 6
REQUESTS = 200
CHUNKS, FEW_CHUNKS = 256, 2
TARGETS = {"inferpulse": 0.3, "inferpulse, traced": 1.0, "inferpulse, on a thread": 0.75}

# Each round's CPU for a request, by variant and number of chunks.
Costs = dict[tuple[str, int], list[float]]


def run_variant(name: str, collector: str) -> None:
    app = create_app()
    flush = VARIANTS[name](app, collector)

    async def cpu_per_request(requests: int, chunks: int) -> float:
        began = time.process_time()
        for _ in range(requests):
            await call(app, chunks)
        flush()
        return (time.process_time() - began) / requests

    with asyncio.Runner() as runner:
        serve_rounds(lambda *values: runner.run(cpu_per_request(*values)))


def measure(collector: str) -> Costs:
    """With a new process for each variant, less the first round, which warms up."""
    costs: Costs = defaultdict(list)
    with variant_processes(__name__, VARIANTS, collector) as rounds:
        for _ in range(ROUNDS + 1):
            for name, run_round in rounds.items():
                requests = REQUESTS // 10 if name == "default peer" else REQUESTS
                for chunks in (CHUNKS, FEW_CHUNKS):
                    costs[name, chunks].append(run_round(requests, chunks))
    return {key: rounds[1:] for key, rounds in costs.items()}


def run() -> None:
    with sink() as collector:
        runs = [measure(collector) for _ in range(PROCESSES)]

    def added(name: str, chunks: int = CHUNKS) -> float:
        """The mean over processes of the median over rounds."""
        return statistics.mean(
            statistics.median(map(operator.sub, costs[name, chunks], costs["bare", chunks]))
            for costs in runs
        )

    bare = statistics.mean(statistics.median(costs["bare", CHUNKS]) for costs in runs)
    row("the bare app", f"{bare * 1e3:.3f} ms")
    for name in list(VARIANTS)[1:]:
        per_chunk = (added(name) - added(name, FEW_CHUNKS)) / (CHUNKS - FEW_CHUNKS)
        row(f"added by {name}", f"{added(name) * 1e3:.3f} ms  ({per_chunk * 1e6:.2f} µs a chunk)")
    for name, limit in TARGETS.items():
        target(f"{name} / lean peer", added(name) / added("lean peer"), limit)


if __name__ == "__main__":
    run_variant(*sys.argv[1:])
