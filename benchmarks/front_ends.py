"""The load of `vllm_load` on the Rust front end: stock, behind our proxy, and the engine alone."""

import asyncio
import statistics
from contextlib import ExitStack

from benchmarks.report import row, target
from benchmarks.streaming_load import Comparison
from benchmarks.vllm_load import sequential_ttft, start
from tests.support.engine_server import MODEL
from tests.support.servers import BIN, ProcessServer
from tests.support.vllm_server import VllmAloneServer


class WireOnly(ProcessServer):
    """`inferpulse proxy`, as it stands before llama.cpp or Ollama."""

    def __init__(self, upstream: ProcessServer) -> None:
        command = [BIN / "inferpulse", "proxy", "--port", "{port}", "--upstream", upstream.url]
        super().__init__(command, upstream.wait_until_ready().folder, strict=0)


def run() -> None:
    with ExitStack() as stack:
        servers = {
            "stock": start(stack, rust=True),
            "stock again": start(stack, rust=True),
            "inferpulse": start(stack, command=(BIN / "inferpulse", "serve", MODEL), rust=True),
            "engine alone": start(stack, kind=VllmAloneServer, rust=True),
            "stock Python": start(stack),
        }
        servers["wire only"] = stack.enter_context(WireOnly(servers["stock again"]))
        comparison = Comparison(servers)
        alone = asyncio.run(sequential_ttft(servers["stock"].port, servers["inferpulse"].port))
    comparison.show_service(added_ms=1.5)
    target("  added with one request at a time", (alone[1] - alone[0]) * 1e3, 1.5, " ms")
    for name in ("stock again", "engine alone"):
        tokens = [
            statistics.mean(one.tokens for one in comparison.rounds[n]) for n in (name, "stock")
        ]
        row(f"tokens a second, {name} / stock", f"{tokens[0] / tokens[1]:.3f}")
    python = comparison.cost("stock Python", "server")
    row("CPU for a token, stock Python's API server", f"{python * 1e6:.1f} µs")

    def share(name: str, *parts: str) -> float:
        return comparison.cost(name, *parts) / python

    row("  over that: stock Rust", f"{share('stock', 'rust'):.2f}")
    target("  our proxy and Rust", share("inferpulse", "server", "rust"), 0.6)
    for name in ("inferpulse", "engine alone", "wire only"):
        ours = f"{share(name, 'server'):.2f} and {share(name, 'companion'):.2f}"
        row(f"  {name}: our server, and the companion", ours)
    for name in ("stock Python", "wire only"):
        del comparison.rounds[name]
    comparison.show_cpu("the Rust front end", "rust", None)
    comparison.show_cpu("the engine core", "engine", None)
