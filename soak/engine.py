"""Real vLLM with a KV cache that is too small, clients that leave, and a lost companion."""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from soak import checks
from soak.client import Client, Response
from soak.faults import lose_companion
from soak.load import Load, baseline, show
from soak.mix import DisconnectPoint, RequestPlan
from tests.support.engine_server import MODEL
from tests.support.vllm_server import SCRIPTED, STOCK_COMMAND, VllmServer
from tests.support.waiting import wait_until

COMMAND = (
    *(*STOCK_COMMAND, *SCRIPTED, "--num-gpu-blocks-override", "66"),
    "--disable-uvicorn-access-log",
)
ENV = {"SCRIPTED_WORKER_DIR": "", "SCRIPTED_STEP_MS": "1"}
OPTIONS: dict[str, Any] = {"env": ENV, "preloaded": True, "start_method": "spawn"}
_LEAVING: tuple[DisconnectPoint, ...] = ("after the upload", "after the headers", "in mid-stream")


def make_plans(rng: random.Random) -> Iterator[RequestPlan]:
    for number in range(60):
        leaves = _LEAVING[number % 3] if number < 12 else None
        body = {
            "model": MODEL,
            "prompt": [rng.randrange(100, 104)] * rng.randint(1, 150),
            "max_tokens": 400 if leaves else rng.randint(1, 60),
            "n": rng.choice([1, 1, 1, 2]),
            "stream": bool(leaves) or rng.random() < 0.7,
        }
        if number == 12:
            body["max_tokens"] = 10_000  # more than its context
        outcomes = () if leaves else ("rejected" if number == 12 else "completed",)
        yield RequestPlan("vllm", "/v1/completions", json.dumps(body).encode(), outcomes, leaves)


def content_of(response: Response) -> object:
    """All but its id and time, and how the tokens fell into chunks."""
    if response.status != 200 or not response.complete:
        return response.status, response.complete, response.body
    frames = response.body.replace(b"data: ", b"").removesuffix(b"[DONE]\n\n").split(b"\n\n")
    choices: dict[int, list[Any]] = defaultdict(lambda: ["", None])
    for frame in filter(None, frames):
        for choice in json.loads(frame)["choices"]:
            text, _ = choices[choice["index"]]
            choices[choice["index"]] = [text + choice["text"], choice["finish_reason"]]
    return choices, response.body.endswith(b"[DONE]\n\n")


def classify(plan: RequestPlan, got: Response, stock: Response | None) -> checks.ClientResult:
    if stock is None:
        return checks.ClientResult("left", ("cancelled client_disconnected", "completed length"))
    if content_of(got) == content_of(stock):
        return checks.ClientResult("served as by stock vLLM", plan.outcomes)
    return checks.ClientResult(f"request {plan.body[:200]!r} got {got}, not {stock}", ())


def soak_vllm(requests: int, folder: Path) -> list[str]:
    with VllmServer(COMMAND, folder, **OPTIONS) as stock:
        plans = make_plans(random.Random(1))
        expected = baseline(stock.wait_until_ready(), Client(stock.port), plans)
    command = [*COMMAND, "--middleware", "inferpulse.Middleware"]
    settings = {"engine_hooks": 1, "strict": 0, "history_max_bytes": "1GiB"}
    with VllmServer(command, folder, **OPTIONS, **settings) as node:
        for client in (node.http, node.admin):  # or the leak check would count our own connections
            client.headers["connection"] = "close"
        load = Load(partial(Client, node.wait_until_ready().port), expected, classify)
        load.apply(lambda: load.sent >= 300, nobody_leaves=True)
        problems = list(check_engine(node))  # so far, the count of preemptions must be exact
        node.usage()  # which starts the thread that reads history
        server = psutil.Process(node.process.pid)

        def resources() -> dict[str, int]:
            return {"descriptors": server.num_fds(), "threads": server.num_threads()}

        before, memory = resources(), server.memory_info().rss

        def kill_companion(wait_for_requests: Callable[[int], None]) -> None:
            lose_companion(node, wait_for_requests)

        show("faults", load.apply_with_faults(requests, {"killed_companion": kill_companion}))
        problems += [*checks.nothing_is_held(node), *checks.leaks(resources, before)]
        print(f"the API server grew by {(server.memory_info().rss - memory) / 1e6:.0f} MB")
        node.admin.get("/pulse/usage?since=0").raise_for_status()  # which has history written
        endings = checks.saved_endings(node.history, load.times)
        problems += [
            *checks.each_request(load.seen, endings),
            *checks.totals(node, load.sent, endings),
            *check_engine(node),
        ]
        load.show()
        show("outcomes", Counter(ending for found in endings.values() for ending in found))
        return [*problems, *checks.clean_exit(node), *map(str, node.incidents())]


def check_engine(node: VllmServer) -> Iterator[str]:
    wait_until(node.is_idle, 60)
    state = node.state()
    if state["engine"]["hooks"] != "scheduler":
        yield f"the hooks fell back: {node.log[-2000:]}"
    ours, theirs = state["cache"]["preemptions"], node.metric("vllm:num_preemptions_total")
    print(f"{ours:,} preemptions, of vLLM's {theirs:,.0f}")
    # One that comes after its client has left is not reported.
    if not (ours and 0 <= theirs - ours <= state["totals"]["cancelled"]):
        yield f"vLLM preempted {theirs} times, and we counted {ours}"
    if node.metric("inferpulse_step_log_losses_total"):
        yield "step reports were lost"
