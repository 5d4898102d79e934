"""Latency of /health while 500 streams each get 20 chunks a second."""

import asyncio
import json
import random
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.report import percentile, row, target
from benchmarks.variants import PATH
from tests.support.servers import BIN, ProcessServer

STREAMS = 500
ROUNDS = 3
PROBES = 500
APPS = {"the bare app's own route": "create_app", "inferpulse": "wrapped_app"}


class Discard(asyncio.Protocol):
    received = 0

    def data_received(self, data: bytes) -> None:
        self.received += len(data)


async def probe_under_load(port: int) -> list[float]:
    loop, streams, latencies = asyncio.get_running_loop(), [], []
    body = json.dumps({"stream": True, "max_tokens": 2000, "pause": 0.05})
    request = f"POST {PATH} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    for _ in range(STREAMS):
        streams.append(await loop.create_connection(Discard, "127.0.0.1", port))
        streams[-1][0].write(request.encode())
        await asyncio.sleep(0.002)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for _ in range(PROBES):
        await asyncio.sleep(random.uniform(0, 0.01))
        began = time.perf_counter()
        writer.write(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
        assert b" 200 " in await reader.readuntil(b"}")
        latencies.append(time.perf_counter() - began)
    writer.close()
    for transport, stream in streams:
        assert stream.received > 5000
        assert not transport.is_closing()
        transport.abort()
    return latencies


def run() -> None:
    latencies: dict[str, list[float]] = defaultdict(list)
    for _ in range(ROUNDS):
        for name, factory in APPS.items():
            command = [BIN / "uvicorn", "--factory", f"benchmarks.variants:{factory}"]
            command += ["--port", "{port}", "--no-access-log"]
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessServer(command, Path(folder), strict=0) as server,
            ):
                latencies[name] += asyncio.run(probe_under_load(server.wait_until_ready().port))
    for name, values in latencies.items():
        median, p99 = percentile(values, 0.5) * 1e3, percentile(values, 0.99) * 1e3
        row(name, f"median {median:.2f} ms, p99 {p99:.2f} ms")
    bare, ours = (percentile(values, 0.99) for values in latencies.values())
    row("p99, inferpulse / bare", f"{ours / bare:.2f}")
    target("p99 of /health", ours * 1e3, 10, " ms")
