"""Adaptive admission beside stock vLLM and vLLM's priorities, with batch work and chat."""

import statistics
from collections.abc import Iterable

from benchmarks.report import at_least, row, target
from benchmarks.sharing.clients import Result, poisson
from benchmarks.sharing.servers import (
    ADAPTIVE,
    TARGETS_S,
    VLLM_PRIORITIES,
    Engine,
    clients_of,
    started,
)
from tests.support.vllm_server import VllmServer

ENGINE = Engine(slots=32, kv_tokens=170_000)
SECONDS, ALONE_S, FAIR_S = 60, 40, 30
BATCH = (1000, 6000), (500, 900)
CHAT = (50, 400), (100, 250)
# The most batch clients that leave chat on target, found by trying.
HELD_BY_HAND = 24


def run() -> None:
    with started(ENGINE, None) as stock:
        alone = tokens_of(batch_alone(stock), "batch")
        plain = beside_chat(stock)
        show("stock", plain, plain)
        show("vLLM's priority", beside_chat(stock, VLLM_PRIORITIES), plain)
        show(f"batch held to {HELD_BY_HAND} clients", beside_chat(stock, count=HELD_BY_HAND), plain)
    with started(ENGINE, ADAPTIVE) as ours:
        results = beside_chat(ours)
        at_least("adaptive: chats on target", on_target(results, "chat"), 0.97)
        at_least(
            "adaptive: batch tokens / stock's",
            tokens_of(results, "batch") / tokens_of(plain, "batch"),
            0.85,
        )
        report_prediction_error(ours, results)
    with started(ENGINE, ADAPTIVE) as ours:
        at_least(
            "batch alone: tokens / stock's", tokens_of(batch_alone(ours), "batch") / alone, 0.95
        )
        report_fairness(ours)


def beside_chat(
    server: VllmServer, priorities: dict[str, int] | None = None, count: int = 64
) -> list[Result]:
    clients = clients_of(server, priorities)
    chats = clients.replay(poisson("chat", 2.5, *CHAT, SECONDS))
    return clients.run(SECONDS, 1, clients.closed_loop("batch", count, *BATCH), chats)


def batch_alone(server: VllmServer) -> list[Result]:
    clients = clients_of(server)
    return clients.run(ALONE_S, 0, clients.closed_loop("batch", 64, *BATCH))


def report_fairness(server: VllmServer) -> None:
    """Neither is listed, and even the smaller always has requests waiting."""
    clients, sizes = clients_of(server), ((200, 1000), (50, 150))
    teams = clients.closed_loop("small", 30, *sizes), clients.closed_loop("large", 300, *sizes)
    results = clients.run(FAIR_S, 0, *teams)
    small, large = (
        sum(one.prompt + one.tokens for one in results if one.tenant == tenant and one.tokens)
        for tenant in ("small", "large")
    )
    target(
        "30 clients beside 300: difference in tokens served", 100 * abs(small / large - 1), 10, "%"
    )


def report_prediction_error(server: VllmServer, results: list[Result]) -> None:
    """Of the newest 1,000 requests, as the server timed them."""
    ids = {one.request_id for one in results}
    timelines = server.admin.get("/pulse/requests?limit=1000&outcome=completed,cancelled").json()
    known = [
        t for t in timelines["requests"] if t["id"] in ids and t["ttft_s"] and t["predicted_ttft_s"]
    ]
    for tenant in sorted({timeline["tenant"] for timeline in known}):
        own = [t for t in known if t["tenant"] == tenant]
        error = statistics.median(abs(t["predicted_ttft_s"] / t["ttft_s"] - 1) for t in own)
        usual_s = statistics.median(t["ttft_s"] for t in own)
        target(f"  prediction error for {tenant} (median {usual_s:.3f} s)", 100 * error, 10, "%")


def show(label: str, results: list[Result], stock: list[Result]) -> None:
    share = tokens_of(results, "batch") / tokens_of(stock, "batch")
    row(
        label,
        f"{on_target(results, 'chat'):.0%} of chats on target, {share:.2f} of the batch tokens",
    )


def on_target(results: list[Result], tenant: str) -> float:
    return statistics.mean(
        one.ttft_s <= TARGETS_S[tenant] for one in results if one.tenant == tenant
    )


def tokens_of(results: Iterable[Result], tenant: str) -> int:
    return sum(one.tokens for one in results if one.tenant == tenant)
