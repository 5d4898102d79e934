"""CPU added to a 256-chunk stream, background threads included."""

import statistics
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack

from benchmarks.contenders import CONTENDERS
from benchmarks.report import row, target
from benchmarks.sink import sink

ROUNDS = 15
REQUESTS = 200
CHUNKS, FEW_CHUNKS = 256, 1


def cpu_per_request(process: subprocess.Popen[str], requests: int, chunks: int) -> float:
    assert process.stdin
    assert process.stdout
    print(requests, chunks, file=process.stdin, flush=True)
    line = next(line for line in process.stdout if line.startswith("cpu "))
    return float(line.split()[1]) / requests


def run() -> None:
    costs: dict[tuple[str, int], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        command = [sys.executable, "-m", "benchmarks.contenders"]
        collector, pipe = stack.enter_context(sink()), subprocess.PIPE
        processes = {
            name: stack.enter_context(
                subprocess.Popen([*command, name, collector], stdin=pipe, stdout=pipe, text=True)
            )
            for name in CONTENDERS
        }
        for _ in range(ROUNDS + 1):
            for name, process in processes.items():
                requests = REQUESTS // 10 if name == "default peer" else REQUESTS
                for chunks in (CHUNKS, FEW_CHUNKS):
                    costs[name, chunks].append(cpu_per_request(process, requests, chunks))

    def added(name: str, chunks: int = CHUNKS) -> float:
        """The median over rounds, less the first, which warms up."""
        pairs = zip(costs[name, chunks][1:], costs["bare", chunks][1:], strict=True)
        return statistics.median(wrapped - bare for wrapped, bare in pairs)

    row("the bare app", f"{statistics.median(costs['bare', CHUNKS]) * 1e3:.3f} ms")
    for name in list(CONTENDERS)[1:]:
        per_chunk = (added(name) - added(name, FEW_CHUNKS)) / (CHUNKS - FEW_CHUNKS)
        row(f"added by {name}", f"{added(name) * 1e3:.3f} ms  ({per_chunk * 1e6:.2f} µs a chunk)")
    target("inferpulse / lean peer", added("inferpulse") / added("lean peer"), 0.4)
    target("the same, every request traced", added("inferpulse, traced") / added("lean peer"), 1.25)
