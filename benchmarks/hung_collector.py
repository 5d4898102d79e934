"""Request latency and time to exit, with a collector that works and one that hangs."""

import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.report import percentile, row, target
from benchmarks.variants import PATH
from tests.support.collector import Collector
from tests.support.servers import BIN, ProcessServer

ROUNDS = 3
REQUESTS = 1500
EXPORT_TIMEOUT_S = 2
COMMAND = [
    *(BIN / "uvicorn", "--factory", "benchmarks.variants:wrapped_app"),
    *("--port", "{port}", "--no-access-log"),
]


def measure(protocol: str, mode: str) -> tuple[list[float], float]:
    collector, latencies = Collector(protocol).listen(), []
    collector.mode = mode
    settings = {"endpoint": collector.endpoint, "protocol": protocol, "strict": 0}
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessServer(COMMAND, Path(folder), export_timeout=EXPORT_TIMEOUT_S, **settings) as node,
    ):
        node.wait_until_ready()
        for _ in range(REQUESTS):
            began = time.perf_counter()
            node.post(PATH, stream=True, max_tokens=16).raise_for_status()
            latencies.append(time.perf_counter() - began)
        began = time.perf_counter()
        node.terminate()
        node.process.wait()
        exit_s = time.perf_counter() - began
    assert mode in collector.attempts
    collector.close()
    return latencies, exit_s


def run() -> None:
    for protocol in ("http", "grpc"):
        latencies: dict[str, list[float]] = defaultdict(list)
        exits: dict[str, list[float]] = defaultdict(list)
        for _ in range(ROUNDS):
            for mode in ("accept", "hang"):
                times, exit_s = measure(protocol, mode)
                latencies[mode] += times
                exits[mode].append(exit_s)
        for name, share in (("median", 0.5), ("p99", 0.99)):
            working, hung = (percentile(latencies[mode], share) for mode in ("accept", "hang"))
            row(f"{protocol}: {name} latency, hung / working", f"{hung / working:.2f}")
        delay = statistics.median(exits["hang"]) - statistics.median(exits["accept"])
        target(f"{protocol}: exit delay / export_timeout", delay / EXPORT_TIMEOUT_S, 1)
