"""A million requests in history: their size, the time of each query, and what streams feel."""

import asyncio
import itertools
import json
import random
import statistics
import tempfile
import time
import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks import traces
from benchmarks.attribution import load
from benchmarks.report import percentile, row, target
from benchmarks.variants import PATH
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.history.folder import FOLDER, HistoryFolder
from inferpulse.companion.store.history.rows import row_from
from inferpulse.companion.store.history.runs import RunFile
from inferpulse.companion.store.history.writer import Writer
from tests.support.client import TOKEN
from tests.support.engine_server import MODEL
from tests.support.servers import BIN, ProcessServer
from tests.support.vllm_server import LONG_CONTEXT, LONG_CONTEXT_ENV, VllmServer

REQUESTS = 1_000_000
DAY_S = 86_400
MAX_BYTES = 2**29
SAMPLED_S = 40
STREAMS, CHUNK_S, ROUND_S, ROUNDS = 64, 0.02, 4, 3
SETTINGS = {"strict": 0, "history_max_bytes": MAX_BYTES, "companion": "process"}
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
        size, _ = fill(Path(folder), overloaded, REQUESTS // 10)
        row("bytes for each request in overload", f"{size:.0f}")
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), usual)


def measure(folder: Path, samples: list[Timeline]) -> None:
    size, known = fill(folder / "state", samples, REQUESTS)
    target("bytes for each request", size, 400)
    command = [BIN / "uvicorn", "--factory", "benchmarks.variants:wrapped_app"]
    command += ["--port", "{port}", "--no-access-log"]
    with ProcessServer(command, folder, **SETTINGS) as server:
        time_queries(server.wait_until_ready(), known)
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


def fill(state_dir: Path, samples: list[Timeline], count: int) -> tuple[float, list[Timeline]]:
    """A day of them, each with ids of its own. Returns the bytes for each, and some of them."""
    node, folder = NodeIdentity("earlier", samples[0]["node_id"]), HistoryFolder(state_dir / FOLDER)
    run_file, rng, known = RunFile(node, node.id, 1), random.Random(1), []
    writer, began, rows = Writer(folder, run_file, MAX_BYTES), time.time() - DAY_S, []
    for number, sample in zip(range(count), itertools.cycle(samples)):
        timeline = sample | {
            "id": rng.randbytes(6).hex() + node.id,
            "client_id": str(uuid.UUID(bytes=rng.randbytes(16))),
            "response_id": f"chatcmpl-{rng.randbytes(16).hex()}",
            "received_at": began + number * DAY_S / count,
            "duration_s": sample["duration_s"] * rng.uniform(0.5, 2),
            "tenant": f"team-{rng.randrange(20)}",
        }
        rows.append(row_from(timeline, timeline["tenant"], 12))
        if number % 10_000 == 9_999:
            known.append(timeline)
        if len(rows) == 1000:
            writer.write(rows, {}, [], [])
    run_file.remove()
    return sum(path.stat().st_size for path in folder.path.iterdir()) / count, known


def time_queries(server: ProcessServer, known: list[Timeline]) -> None:
    def timed(path: str) -> tuple[float, Any]:
        began = time.perf_counter()
        answer = server.admin.get(path).raise_for_status().json()
        return time.perf_counter() - began, answer

    for name in ("id", "client_id", "response_id"):
        results = [timed(f"/pulse/requests/{one[name]}") for one in known]
        assert [answer["id"] for _, answer in results] == [one["id"] for one in known]
        target(f"lookup by {name}, p95", percentile([s for s, _ in results], 0.95) * 1e3, 20, " ms")
    seconds, answer = timed("/pulse/requests?sort=slowest&since=13h&until=12h")
    target(f"the slowest of an hour's {answer['matched']:,}", seconds, 1, " s")
    seconds, answer = timed("/pulse/usage?since=25h")
    assert sum(one["requests"] for one in answer["tenants"]) == REQUESTS
    target("a day's usage", seconds, 1, " s")
    for path in ("requests?sort=slowest&since=25h", "trend?since=1d", "summary?since=1d"):
        row(path, f"{timed(f'/pulse/{path}')[0]:.2f} s")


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
