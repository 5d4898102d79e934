"""Memory over a million requests of every outcome, each with an id and a model of its own."""

import asyncio
import itertools
import sys
import tempfile
from contextlib import suppress
from typing import Any

import httpx
import psutil

from benchmarks.report import row, target
from benchmarks.rounds import resident_bytes, serve_rounds, variant_processes
from benchmarks.sink import sink
from benchmarks.variants import CLOSING, OPENING, PATH, TOKENS, frame

TOKEN = "benchmark"
ROUNDS = 10
REQUESTS = 100_000
AT_ONCE, BETWEEN_WAITS = 20, 500
_START = {"type": "http.response.start", "headers": [(b"content-type", b"text/event-stream")]}


async def keep_pace(app: Any) -> None:
    """With no sockets and no model, requests would come faster than any companion takes them.
    A query for a range is answered once history has all that has ended."""
    headers = {"authorization": f"Bearer {TOKEN}"}
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), headers=headers) as client:
        await client.get("http://node/pulse/usage?since=1s")


def run_variant(name: str, collector: str, folder: str) -> None:
    def no_handle() -> None:
        return None

    current_request: Any = no_handle

    async def bare(scope: Any, receive: Any, send: Any) -> None:
        number = scope.get("number", 1)
        await receive()
        if request := current_request():
            request.queued(ahead=3)
            request.prefill_started(prompt_tokens=500, cached_tokens=256)
            request.tokens(3)
        await send({**_START, "status": 400 if number % 20 == 2 else 200})
        for chunk in (frame([], model=f"model-{number}"), OPENING, *TOKENS[:3]):
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        if number % 20 == 3:
            raise RuntimeError
        if number % 20 == 4:
            raise asyncio.CancelledError
        await send({"type": "http.response.body", "body": b"".join(CLOSING)})

    app: Any = bare
    if name == "inferpulse":
        import inferpulse

        export = inferpulse.ExportConfig(endpoint=collector, sample_ratio=0.1)
        settings: Any = {"journal_dir": folder, "state_dir": folder, "app_health_path": None}
        settings |= {"companion": "process", "admin_token": TOKEN}
        app = inferpulse.Middleware(bare, inferpulse.Config(export=export, **settings))
        current_request = inferpulse.current_request
    numbers = itertools.count()

    async def call(number: int) -> None:
        unread = [{"type": "http.request", "body": b'{"model": "model-%d"}' % number}]

        async def receive() -> Any:
            return unread.pop() if unread else await asyncio.Future()

        async def send(message: Any) -> None:
            """Nobody reads."""

        headers = [(b"x-request-id", b"client-%d" % number)]
        scope = {"type": "http", "method": "POST", "path": PATH, "headers": headers}
        with suppress(RuntimeError, asyncio.CancelledError):
            await app({**scope, "number": number}, receive, send)

    async def serve(requests: int) -> list[int]:
        """Returns the memory of this process, and of its companion."""
        for sent in range(0, requests, AT_ONCE):
            await asyncio.gather(*map(call, itertools.islice(numbers, AT_ONCE)))
            if name == "inferpulse" and sent % BETWEEN_WAITS == 0:
                await keep_pace(app)
        return [resident_bytes(), *(resident_bytes(one.pid) for one in psutil.Process().children())]

    with asyncio.Runner() as runner:
        serve_rounds(lambda requests: runner.run(serve(requests)))


def run() -> None:
    with (
        sink() as collector,
        tempfile.TemporaryDirectory() as folder,
        variant_processes(__name__, ["bare", "inferpulse"], collector, folder) as rounds,
    ):
        sizes = [
            (*rounds["inferpulse"](REQUESTS), *rounds["bare"](REQUESTS)) for _ in range(ROUNDS)
        ]
    show("added to the server", [(server - bare) / 1e6 for server, _, bare in sizes], 100)
    show("the companion", [companion / 1e6 for _, companion, _ in sizes], 120)


def show(label: str, sizes: list[float], limit: float) -> None:
    row(f"{label}, after each {REQUESTS:,}", ", ".join(f"{size:.0f}" for size in sizes) + " MB")
    target("  the most, imports included", max(sizes), limit, " MB")
    half = ROUNDS // 2
    target("  most in the second half / in the first", max(sizes[half:]) / max(sizes[:half]), 1.05)


if __name__ == "__main__":
    run_variant(*sys.argv[1:])
