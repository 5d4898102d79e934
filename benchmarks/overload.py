"""Goodput on the two traces as two tenants, below and above capacity, beside the alternatives."""

import os
from collections import defaultdict

from benchmarks import traces
from benchmarks.report import at_least, row
from benchmarks.sharing import report_prediction_error
from benchmarks.sharing.clients import Result
from benchmarks.sharing.servers import (
    ADAPTIVE,
    TARGETS_S,
    VLLM_PRIORITIES,
    Engine,
    clients_of,
    started,
)
from tests.support.vllm_server import VllmServer

# A slow card, so that its capacity is within what a small machine can send and stream.
ENGINES = {
    "prefill": Engine(256, 170_000, "slow_prefill"),
    "kv": Engine(256, 33_000, "other_coefficients"),
}
SECONDS = 30
LOADS = (0.5, 1, 1.5, 2)
# Seconds into the traces. Code comes in bursts; from here it is about its usual third.
FROM = 2340
# The best `max_concurrent` and `max_queue` that a search on the tests' simulated engine found.
_LIMITS = {"prefill": (64, 4), "kv": (32, 0)}


def run() -> None:
    row("load", traces.describe())
    for name in os.environ.get("LIMITS", ",".join(ENGINES)).split(","):
        print(f"\n  The limit is {name}")
        compare(ENGINES[name], *_LIMITS[name])


def compare(engine: Engine, limit: int, queue: int) -> None:
    found: dict[float, dict[str, list[Result]]] = defaultdict(dict)
    with started(engine, None) as server:
        capacity = measure_capacity(server)
        row("stock's capacity", f"{capacity:.1f} requests a second")
        for load in LOADS:
            found[load]["stock"] = replay(server, load * capacity)
            if load >= 1:
                found[load]["priority"] = replay(server, load * capacity, VLLM_PRIORITIES)
    with started(engine, {"max_concurrent": limit, "max_queue": queue}) as server:
        for load in LOADS[1:]:
            found[load][f"limit {limit}"] = replay(server, load * capacity)
    with started(engine, ADAPTIVE) as server:
        for load in LOADS:
            ours, others = replay(server, load * capacity), found[load]
            figures = (
                f"{name} {goodput(results):.1f}"
                for name, results in {**others, "adaptive": ours}.items()
            )
            row(f"at {load:g} times capacity: goodput a second", ", ".join(figures))
            if load < 1:
                at_least("  tokens / stock's", tokens(ours) / tokens(others["stock"]), 0.98)
                row("  refused", str(sum(one.status == 429 for one in ours)))
            else:
                at_least(
                    "  adaptive / the best other",
                    goodput(ours) / max(map(goodput, others.values())),
                    1,
                )
            report_prediction_error(server, ours)


def arrivals(rate: float, seconds: float) -> list[traces.Arrival]:
    """The traces' next requests, at the speed that gives that mean rate."""
    both = sorted(one for name in ("conv", "code") for one in traces.arrivals(name, 600, FROM))
    chosen = both[: int(rate * seconds)]
    return [one._replace(at=one.at * seconds / chosen[-1].at) for one in chosen]


def measure_capacity(server: VllmServer) -> float:
    """The rate at which first tokens come while there is always a backlog."""
    clients, settled_s = clients_of(server), 5
    results = clients.run(SECONDS, 0, clients.replay(arrivals(20, SECONDS)))
    served = sum(settled_s < one.sent_at + one.ttft_s < SECONDS for one in results)
    return served / (SECONDS - settled_s)


def replay(
    server: VllmServer, rate: float, priorities: dict[str, int] | None = None
) -> list[Result]:
    clients = clients_of(server, priorities)
    return clients.run(SECONDS, max(TARGETS_S.values()), clients.replay(arrivals(rate, SECONDS)))


def goodput(results: list[Result]) -> float:
    return sum(one.ttft_s <= TARGETS_S[one.tenant] for one in results) / SECONDS


def tokens(results: list[Result]) -> int:
    return sum(one.tokens for one in results)
