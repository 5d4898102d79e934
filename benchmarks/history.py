"""Millions of requests in history: their size, the time of each query, and what streams feel."""

import asyncio
import itertools
import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks import traces
from benchmarks.attribution import load
from benchmarks.queries import Filled, fill, time_queries
from benchmarks.report import percentile, row, target
from benchmarks.variants import PATH
from tests.support.client import TOKEN
from tests.support.engine_server import MODEL
from tests.support.servers import BIN, ProcessServer
from tests.support.vllm_server import LONG_CONTEXT, LONG_CONTEXT_ENV, VllmServer

REQUESTS = 1_000_000
MAX_BYTES = 2**30
SAMPLED_S = 40
STREAMS, CHUNK_S, ROUND_S, ROUNDS = 64, 0.02, 4, 3
SETTINGS = {"strict": 0, "companion": "process"}
SCRAPE, SCRAPE_EVERY_S = "/metrics", 0.05
LOOPED = (
    "/pulse/requests?limit=1000",
    "/pulse/requests?limit=1000&sort=slowest&since=1d",
    "/pulse/summary?since=1d",
    "/pulse/trend?since=1d",
    "/pulse/trace",
    SCRAPE,
)

Timeline = dict[str, Any]


def run() -> None:
    row("load", traces.describe())
    with tempfile.TemporaryDirectory() as folder:
        usual, overloaded = real_timelines(Path(folder))
    for name, samples in (("the conversation trace", usual), ("overload", overloaded)):
        delays = statistics.mean(len(one["delays"]) for one in samples)
        row(f"{name}: real requests, and the delays of each", f"{len(samples)}, {delays:.1f}")
    with tempfile.TemporaryDirectory() as folder:
        size = fill(Path(folder), overloaded, MAX_BYTES, last_day=REQUESTS // 10).bytes_each
        row("bytes for each request in overload", f"{size:.0f}")
    for title, last_day, month_before in (
        ("a million in a day", REQUESTS, 0),
        ("a million in a month", REQUESTS // 32, REQUESTS * 31 // 32),
        ("ten million in a month, of which one in its last day", REQUESTS, 9 * REQUESTS),
    ):
        row(title, "")
        max_bytes = MAX_BYTES * (last_day + month_before) // REQUESTS
        with tempfile.TemporaryDirectory() as folder:
            state_dir = Path(folder, "state")
            filled = fill(state_dir, usual, max_bytes, last_day=last_day, month_before=month_before)
            measure(Path(folder), filled, max_bytes, with_streams=not month_before)


def measure(folder: Path, filled: Filled, max_bytes: int, *, with_streams: bool) -> None:
    target("bytes for each request", filled.bytes_each, 600)
    row("written to the disk for each", f"{filled.written_each / 1e3:.0f} KB")
    command = [BIN / "uvicorn", "--factory", "benchmarks.variants:wrapped_app"]
    command += ["--port", "{port}", "--no-access-log"]
    with ProcessServer(command, folder, history_max_bytes=max_bytes, **SETTINGS) as server:
        time_queries(server.wait_until_ready(), filled)
        if not with_streams:
            return
        for _ in range(1000):  # so that memory is full too
            server.post(max_tokens=8, stream=True)
        gaps: dict[str | None, list[float]] = defaultdict(list)
        for _, looped in itertools.product(range(ROUNDS), (None, *LOOPED)):
            gaps[looped] += asyncio.run(gaps_between_chunks(server, looped))
    alone = percentile(gaps.pop(None), 0.99)
    row("p99 gap between chunks, with no query", f"{alone * 1e3:.1f} ms")
    for looped, values in gaps.items():
        target(f"  over that, {looped}", percentile(values, 0.99) / alone, 1.05)


def real_timelines(folder: Path) -> list[list[Timeline]]:
    """From vLLM, so that they have phases, delays and culprits: of one trace, and of both."""
    found = []
    command = [BIN / "inferpulse", "serve", MODEL, *LONG_CONTEXT, "--max-num-seqs", load.SLOTS]
    settings = {"tenant_from": "header:x-team", "strict": 0, "console": "off"}
    with VllmServer(command, folder, env=LONG_CONTEXT_ENV, **settings) as server:
        server.wait_until_ready()
        for names in (["conv"], ["conv", "code"]):
            arrivals = [one for name in names for one in traces.arrivals(name, SAMPLED_S, 840)]
            since = time.time()
            asyncio.run(load.replay(server, "q", arrivals))
            listed = server.admin.get(f"/pulse/requests?limit=1000&since={since}")
            found.append(listed.json()["requests"])
    return found


class Gaps(asyncio.Protocol):
    def __init__(self) -> None:
        self.times: list[float] = []

    def data_received(self, data: bytes) -> None:
        self.times.append(time.perf_counter())


async def gaps_between_chunks(server: ProcessServer, looped: str | None) -> list[float]:
    loop, streams = asyncio.get_running_loop(), []
    body = json.dumps({"stream": True, "max_tokens": 100_000, "pause": CHUNK_S})
    request = f"POST {PATH} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    for _ in range(STREAMS):
        streams.append(await loop.create_connection(Gaps, "127.0.0.1", server.port))
        streams[-1][0].write(request.encode())
    await asyncio.sleep(0.2)
    began = time.perf_counter()
    async with aiohttp.ClientSession(headers={"authorization": f"Bearer {TOKEN}"}) as session:
        while looped and time.perf_counter() - began < ROUND_S:
            async with session.get(server.url + looped, raise_for_status=True) as response:
                async for _ in response.content.iter_any():
                    pass
            await asyncio.sleep(SCRAPE_EVERY_S if looped == SCRAPE else 0)
    await asyncio.sleep(began + ROUND_S - time.perf_counter())
    gaps = []
    for transport, stream in streams:
        transport.abort()
        gaps += [after - at for at, after in itertools.pairwise(stream.times) if at > began]
    return gaps
