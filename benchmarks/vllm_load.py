"""Real vLLM under 64 streams, stock and with every hook on. A second stock shows the noise."""

import asyncio
import itertools
import json
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.report import at_least, percentile, row, target
from benchmarks.variants import PATH
from tests.support.client import TOKEN
from tests.support.engine_server import HELLO, MODEL
from tests.support.vllm_server import PORTABLE, STOCK_COMMAND, VllmServer

STREAMS = 64
STEP_MS = int(os.environ.get("STEP_MS", "20"))
ROUNDS = 30
RAMP_S, ROUND_S = 1.5, 2.5
SEQUENTIAL_REQUESTS = 300
READING_S = 30.0
FLAGS = (
    *("--worker-cls", "benchmarks.timestamping_worker.TimestampingWorker", "--enforce-eager"),
    *("--max-model-len", "1024", "--block-size", "16", "--num-gpu-blocks-override", "4096"),
    "--disable-uvicorn-access-log",
)
_numbers = itertools.count()

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass
class LoadStats:
    tokens: int = 0
    # Of the API server's process, with all its threads.
    cpu_s: float = 0.0
    first_token_s: list[float] = field(default_factory=list)


async def send_request(connection: Connection, stats: LoadStats, max_tokens: int) -> None:
    reader, writer = connection
    body = json.dumps({"model": MODEL, "messages": HELLO, "max_tokens": max_tokens, "stream": True})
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


async def sequential_ttft(*ports: int) -> list[float]:
    """Each server's median time to first token, with one request at a time between them."""
    turns = [(await asyncio.open_connection("127.0.0.1", port), LoadStats()) for port in ports]
    for _ in range(SEQUENTIAL_REQUESTS):
        for connection, stats in turns:
            await send_request(connection, stats, 2)
    for (_, writer), _ in turns:
        writer.close()
    return [statistics.median(stats.first_token_s) for _, stats in turns]


async def apply_load(server: VllmServer, seconds: float, seed: int) -> LoadStats:
    stats, port, process = LoadStats(), server.port, psutil.Process(server.process.pid)
    async with asyncio.TaskGroup() as group:
        rngs = (random.Random(seed * STREAMS + number) for number in range(STREAMS))
        clients = [group.create_task(run_client(port, stats, rng)) for rng in rngs]
        await asyncio.sleep(RAMP_S)
        stats.tokens, stats.first_token_s = 0, []
        cpu_before = sum(process.cpu_times()[:2])
        await asyncio.sleep(seconds)
        stats.cpu_s = sum(process.cpu_times()[:2]) - cpu_before
        for client in clients:
            client.cancel()
    return stats


async def read_prefill_events(server: VllmServer) -> dict[str, float]:
    """When each request's `prefill_started` was read, by the client's id."""
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(f"GET /pulse/events HTTP/1.0\r\nAuthorization: Bearer {TOKEN}\r\n\r\n".encode())
    load, names, read_at = asyncio.create_task(apply_load(server, READING_S, 0)), {}, {}
    while not load.done():
        if (line := await reader.readline()).startswith(b"data: "):
            event = json.loads(line[6:])
            if event["kind"] == "request_received":
                names[event["request_id"]] = event["data"]["client_id"]
            elif event["kind"] == "prefill_started" and event["request_id"] in names:
                read_at[names[event["request_id"]]] = time.monotonic()
    writer.close()
    return read_at


def start(stack: ExitStack, *flags: str, **settings: object) -> VllmServer:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    env = {**PORTABLE, "SCRIPTED_WORKER_DIR": "", "SCRIPTED_STEP_MS": str(STEP_MS)}
    server = VllmServer(
        [*STOCK_COMMAND, *FLAGS, *flags],
        folder,
        env=env,
        start_method="spawn",
        strict=0,
        **settings,
    )
    return stack.enter_context(server)


def run() -> None:
    stats_by_server: dict[str, list[LoadStats]] = defaultdict(list)
    with ExitStack() as stack:
        hooked = start(stack, "--middleware", "inferpulse.Middleware", engine_hooks=1)
        stock = start(stack)
        servers = [("stock", stock), ("inferpulse", hooked), ("stock again", start(stack))]
        servers.append(
            ("timestamps", start(stack, "--middleware", "benchmarks.variants.Timestamps"))
        )
        for _, server in servers:
            asyncio.run(apply_load(server.wait_until_ready(), 1, 0))
        assert hooked.state()["engine"]["hooks"] == "scheduler"
        for seed in range(ROUNDS):
            servers.append(servers.pop(0))
            for name, server in servers:
                stats_by_server[name].append(asyncio.run(apply_load(server, ROUND_S, seed)))
        alone = asyncio.run(sequential_ttft(stock.port, hooked.port))
        read_at = asyncio.run(read_prefill_events(hooked))
        stamps = dict(map(str.split, (hooked.folder / "scheduled").read_text().splitlines()))
        assert hooked.state()["events"]["internal_errors"] == {}

    rates, waits, costs = {}, {}, {}
    for name, rounds in stats_by_server.items():
        rates[name] = statistics.mean(stats.tokens for stats in rounds) / ROUND_S
        costs[name] = sum(stats.cpu_s for stats in rounds) / sum(stats.tokens for stats in rounds)
        samples = [wait for stats in rounds for wait in stats.first_token_s]
        waits[name] = statistics.median(samples) * 1e3
        row(name, f"{rates[name]:.0f} tokens/s; first token {waits[name]:.1f} ms ({len(samples)})")
    by_round = [
        (statistics.median(ours.first_token_s) - statistics.median(theirs.first_token_s)) * 1e3
        for ours, theirs in zip(
            stats_by_server["inferpulse"], stats_by_server["stock"], strict=True
        )
    ]
    row("the API server's CPU for a token, stock", f"{costs['stock'] * 1e6:.1f} µs")
    target("the same, inferpulse / stock", costs["inferpulse"] / costs["stock"], 1.07)
    row("the same, stock / stock", f"{costs['stock again'] / costs['stock']:.2f}")
    row("the same, timestamps alone / stock", f"{costs['timestamps'] / costs['stock']:.2f}")
    at_least("tokens a second, inferpulse / stock", rates["inferpulse"] / rates["stock"], 0.99)
    row("the same, stock / stock", f"{rates['stock again'] / rates['stock']:.3f}")
    target(
        "added to the median time to first token", waits["inferpulse"] - waits["stock"], 2, " ms"
    )
    row("the same, stock over stock", f"{waits['stock again'] - waits['stock']:.2f} ms")
    row("its standard error, from the rounds", f"{statistics.stdev(by_round) / ROUNDS**0.5:.2f} ms")
    row("added with one request at a time", f"{(alone[1] - alone[0]) * 1e3:.2f} ms")
    delays = [(at - float(stamps[name])) * 1e3 for name, at in read_at.items()]
    row(f"scheduler to reader, median of {len(delays)}", f"{statistics.median(delays):.2f} ms")
    target("scheduler to reader, p99", percentile(delays, 0.99), 20, " ms")
