"""Real vLLM under 64 streams, stock and with every hook on. A second stock shows the noise."""

import asyncio
import json
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.report import percentile, row, target
from benchmarks.streaming_load import STEP_MS, Comparison, LoadStats, apply_load, send_request
from tests.support.client import TOKEN
from tests.support.vllm_server import PORTABLE, STOCK_COMMAND, VllmServer

SEQUENTIAL_REQUESTS = 300
READING_S = 30.0
FLAGS = (
    *("--worker-cls", "benchmarks.timestamping_worker.TimestampingWorker", "--enforce-eager"),
    *("--max-model-len", "1024", "--block-size", "16", "--num-gpu-blocks-override", "4096"),
    "--disable-uvicorn-access-log",
)
HOOKED = "--middleware", "inferpulse.Middleware"


async def sequential_ttft(*ports: int) -> list[float]:
    """Each server's median time to first token, with one request at a time between them."""
    turns = [(await asyncio.open_connection("127.0.0.1", port), LoadStats()) for port in ports]
    for _ in range(SEQUENTIAL_REQUESTS):
        for connection, stats in turns:
            await send_request(connection, stats, 2)
    for (_, writer), _ in turns:
        writer.close()
    return [statistics.median(stats.first_token_s) for _, stats in turns]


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


def start(
    stack: ExitStack,
    *flags: str,
    command: tuple[object, ...] = STOCK_COMMAND,
    kind: type[VllmServer] = VllmServer,
    rust: bool = False,
    **settings: object,
) -> VllmServer:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    env = {**PORTABLE, "SCRIPTED_WORKER_DIR": "", "SCRIPTED_STEP_MS": str(STEP_MS)}
    env["VLLM_USE_RUST_FRONTEND"] = str(int(rust))
    settings |= {"env": env, "start_method": "spawn", "strict": 0}
    return stack.enter_context(kind([*command, *FLAGS, *flags], folder, **settings))


def run() -> None:
    with ExitStack() as stack:
        stock, hooked = start(stack), start(stack, *HOOKED, engine_hooks=1)
        timestamps = start(stack, "--middleware", "benchmarks.variants.Timestamps")
        others = {"stock again": start(stack), "timestamps": timestamps}
        comparison = Comparison({"stock": stock, "inferpulse": hooked, **others})
        alone = asyncio.run(sequential_ttft(stock.port, hooked.port))
        read_at = asyncio.run(read_prefill_events(hooked))
        stamps = dict(map(str.split, (hooked.folder / "scheduled").read_text().splitlines()))
    comparison.show_service()
    row("  added with one request at a time", f"{(alone[1] - alone[0]) * 1e3:.2f} ms")
    comparison.show_cpu("the API server", "server", 1.06)
    comparison.show_companion(1.18)
    comparison.show_cpu("the engine core", "engine", 1.05)
    delays = [(at - float(stamps[name])) * 1e3 for name, at in read_at.items()]
    row(f"scheduler to reader, median of {len(delays)}", f"{statistics.median(delays):.2f} ms")
    target("scheduler to reader, p99", percentile(delays, 0.99), 40, " ms")
