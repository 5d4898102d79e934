"""64 clients that stream from an engine, again and again, and the CPU that its processes use."""

import asyncio
import itertools
import json
import os
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import psutil

from benchmarks.report import at_least, row, target
from benchmarks.rounds import cpu_seconds
from benchmarks.variants import PATH
from tests.support.engine_server import HELLO, MODEL, EngineServer

STREAMS = 64
STEP_MS = int(os.environ.get("STEP_MS", "20"))
ROUNDS = int(os.environ.get("ROUNDS", "30"))
RAMP_S, ROUND_S = 1.5, 2.5
_PARTS = {"inferpulse.companion": "companion", "vllm-rs": "rust", "admin_server": "server"}
_numbers = itertools.count()

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass
class LoadStats:
    tokens: int = 0
    # By part: `server`, `companion`, `rust` for that front end, and `engine` for the rest.
    cpu_s: dict[str, float] = field(default_factory=dict)
    first_token_s: list[float] = field(default_factory=list)


async def send_request(connection: Connection, stats: LoadStats, max_tokens: int) -> None:
    reader, writer = connection
    # On the CPU, sampling at a temperature would take SGLang several times as long as a step.
    options = {"max_tokens": max_tokens, "stream": True, "temperature": 0}
    body = json.dumps({"model": MODEL, "messages": HELLO, **options})
    head = f"POST {PATH} HTTP/1.1\r\nHost: x\r\nX-Request-Id: r{next(_numbers)}\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    began: float | None = time.perf_counter()
    writer.write((head + body).encode())
    data = b""
    while not data.endswith(b"0\r\n\r\n"):
        data = await reader.read(65536)
        assert data
        # Each token is one word, and a chunk may hold several.
        texts = (part.partition(b'"')[0] for part in data.split(b'"content":"')[1:])
        if tokens := sum(text.count(b" ") for text in texts):
            stats.tokens += tokens
            if began is not None:
                stats.first_token_s.append(time.perf_counter() - began)
                began = None


async def run_client(port: int, stats: LoadStats, rng: random.Random) -> None:
    await asyncio.sleep(rng.uniform(0, RAMP_S / 2))
    connection = await asyncio.open_connection("127.0.0.1", port)
    try:
        while True:
            # Otherwise each request would arrive at the same point of a step.
            await asyncio.sleep(rng.uniform(0, STEP_MS / 1000))
            await send_request(connection, stats, rng.randint(32, 96))
    finally:
        connection[1].close()


async def apply_load(server: EngineServer, seconds: float, seed: int) -> LoadStats:
    stats, parts = LoadStats(), processes_of(server)
    async with asyncio.TaskGroup() as group:
        rngs = (random.Random(seed * STREAMS + number) for number in range(STREAMS))
        clients = [group.create_task(run_client(server.port, stats, rng)) for rng in rngs]
        await asyncio.sleep(RAMP_S)
        stats.tokens, stats.first_token_s = 0, []
        before = {part: sum(map(cpu_seconds, pids)) for part, pids in parts.items()}
        await asyncio.sleep(seconds)
        for part, pids in parts.items():
            stats.cpu_s[part] = sum(map(cpu_seconds, pids)) - before[part]
        for client in clients:
            client.cancel()
    return stats


def processes_of(server: EngineServer) -> dict[str, list[int]]:
    parts: dict[str, list[int]] = {part: [] for part in ("engine", *_PARTS.values())}
    parts["server"].append(server.process.pid)
    for child in psutil.Process(server.process.pid).children(recursive=True):
        command = " ".join(child.cmdline())
        parts[next((_PARTS[mark] for mark in _PARTS if mark in command), "engine")].append(
            child.pid
        )
    return parts


class Comparison:
    """The servers take turns. They must include `stock`, `stock again` and `inferpulse`."""

    def __init__(self, servers: dict[str, EngineServer]) -> None:
        self.rounds: dict[str, list[LoadStats]] = defaultdict(list)
        order = list(servers)
        for server in servers.values():
            asyncio.run(apply_load(server.wait_until_ready(), 1, 0))
        state = servers["inferpulse"].state()
        assert state["engine"]["hooks"] == "scheduler"
        assert state["companion"]["placement"] == "process"
        for seed in range(ROUNDS):
            order.append(order.pop(0))
            for name in order:
                self.rounds[name].append(asyncio.run(apply_load(servers[name], ROUND_S, seed)))
        assert servers["inferpulse"].state()["events"]["internal_errors"] == {}
        self._companion_bytes = psutil.Process(state["companion"]["pid"]).memory_info().rss

    def cost(self, name: str, *parts: str) -> float:
        """CPU seconds for a token."""
        return _cost(self.rounds[name], parts)

    def show_cpu(self, label: str, part: str, limit: float | None) -> None:
        stock = self.cost("stock", part)
        row(f"{label}: CPU for a token, stock", f"{stock * 1e6:.1f} µs")
        for name in sorted(self.rounds.keys() - {"stock"}):
            pairs = zip(self.rounds[name], self.rounds["stock"], strict=True)
            ratios = [_cost([ours], [part]) / _cost([theirs], [part]) for ours, theirs in pairs]
            error = statistics.stdev(ratios) / ROUNDS**0.5
            text, ratio = f"  {name} / stock, ± {error:.3f}", self.cost(name, part) / stock
            if name == "inferpulse" and limit is not None:
                target(text, ratio, limit)
            else:
                row(text, f"{ratio:.2f}")

    def show_companion(self, limit: float | None) -> None:
        label = "the server and the companion, over stock's server"
        ratio = self.cost("inferpulse", "server", "companion") / self.cost("stock", "server")
        if limit is None:
            row(label, f"{ratio:.2f}")
        else:
            target(label, ratio, limit)
        target("the companion's memory", self._companion_bytes / 1e6, 120, " MB")

    def show_service(self, added_ms: float = 2) -> None:
        rates, waits = {}, {}
        for name, rounds in self.rounds.items():
            rates[name] = statistics.mean(stats.tokens for stats in rounds) / ROUND_S
            samples = [wait for stats in rounds for wait in stats.first_token_s]
            waits[name] = statistics.median(samples) * 1e3
            row(name, f"{rates[name]:.0f} tokens/s; first token {waits[name]:.1f} ms")
        at_least("tokens a second, inferpulse / stock", rates["inferpulse"] / rates["stock"], 0.97)
        row("  stock again / stock", f"{rates['stock again'] / rates['stock']:.3f}")
        by_round = [
            (statistics.median(ours.first_token_s) - statistics.median(theirs.first_token_s)) * 1e3
            for ours, theirs in zip(self.rounds["inferpulse"], self.rounds["stock"], strict=True)
        ]
        error, added = (
            statistics.stdev(by_round) / ROUNDS**0.5,
            waits["inferpulse"] - waits["stock"],
        )
        target(f"added to the median first token, ± {error:.2f} ms", added, added_ms, " ms")
        row("  stock again over stock", f"{waits['stock again'] - waits['stock']:.2f} ms")


def _cost(rounds: list[LoadStats], parts: Iterable[str]) -> float:
    used = sum(stats.cpu_s[part] for part in parts for stats in rounds)
    return used / sum(stats.tokens for stats in rounds)
