"""CPU added to a 256-chunk stream, background threads included."""

import asyncio
import statistics
import sys
import time
from collections import defaultdict

from benchmarks.report import row, target
from benchmarks.rounds import serve_rounds, variant_processes
from benchmarks.sink import sink
from benchmarks.variants import VARIANTS, call, create_app

ROUNDS = 30
REQUESTS = 200
CHUNKS, FEW_CHUNKS = 256, 2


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


def run() -> None:
    costs: dict[tuple[str, int], list[float]] = defaultdict(list)
    with sink() as collector, variant_processes(__name__, VARIANTS, collector) as rounds:
        for _ in range(ROUNDS + 1):
            for name, run_round in rounds.items():
                requests = REQUESTS // 10 if name == "default peer" else REQUESTS
                for chunks in (CHUNKS, FEW_CHUNKS):
                    costs[name, chunks].append(run_round(requests, chunks))

    def added(name: str, chunks: int = CHUNKS) -> float:
        """The median over rounds, less the first, which warms up."""
        pairs = zip(costs[name, chunks][1:], costs["bare", chunks][1:], strict=True)
        return statistics.median(wrapped - bare for wrapped, bare in pairs)

    row("the bare app", f"{statistics.median(costs['bare', CHUNKS]) * 1e3:.3f} ms")
    for name in list(VARIANTS)[1:]:
        per_chunk = (added(name) - added(name, FEW_CHUNKS)) / (CHUNKS - FEW_CHUNKS)
        row(f"added by {name}", f"{added(name) * 1e3:.3f} ms  ({per_chunk * 1e6:.2f} µs a chunk)")
    target("inferpulse / lean peer", added("inferpulse") / added("lean peer"), 0.4)
    target("the same, every request traced", added("inferpulse, traced") / added("lean peer"), 1.25)


if __name__ == "__main__":
    run_variant(*sys.argv[1:])
