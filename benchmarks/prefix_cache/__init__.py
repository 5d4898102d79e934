"""Whether misses get the right cause and culprit, and the curve is true, on both real engines."""

import os
import re
import tempfile
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from benchmarks import traces
from benchmarks.prefix_cache import load
from benchmarks.prefix_cache.load import Turn
from benchmarks.prefix_cache.truth import Served, TrueMiss, true_misses
from benchmarks.report import at_least, row, target
from tests.contract.engines import ENGINES
from tests.support.engine_server import MODEL

KV_TOKENS = 98_304
AT_ONCE = 3
# Each one's trace, and the tokens of its system prompt.
LOADS = {"agents": (load.agents, 500), "chats": (load.chats, 60)}
_FLAGS = {"vllm": ("--enable-auto-tool-choice", "--tool-call-parser", "hermes"), "sglang": ()}


def run() -> None:
    row("load", traces.describe())
    chosen = os.environ.get("CASES", "").split(",")
    for engine in ENGINES:
        for name, (read, system_tokens) in LOADS.items():
            if all(word in ("", engine.name, name) for word in chosen):
                print(f"\n  {engine.name}, {name}")
                measure(engine, load.with_causes(read(), system_tokens, KV_TOKENS * 3 // 4))


def measure(engine: Any, turns: list[Turn | None]) -> None:
    served, resets, caches, found = replay(engine, turns, KV_TOKENS)
    score(served, caches, true_misses(served, resets, 16 if engine.name == "vllm" else 1))
    curve = {round(p["tokens"] / KV_TOKENS, 2): p["hit_ratio"] for p in found["curve"]}
    row("hit ratio", f"{hit_ratio(served):.2%}")
    for size in map(float, os.environ.get("SIZES", "0.5 2").split()):
        real = hit_ratio(replay(engine, turns, int(size * KV_TOKENS))[0])
        label = f"curve at {size} times: {curve[size]:.2%}, and really {real:.2%}"
        target(label, 100 * abs(curve[size] - real), 1, " points")


def replay(
    engine: Any, turns: list[Turn | None], kv_tokens: int
) -> tuple[list[Served], list[float], list[Any], Any]:
    """A few at a time, and each conversation's turns in order."""
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(AT_ONCE) as pool:
        (template := Path(name, "template.jinja")).write_text(load.TEMPLATE)
        flags = "--chat-template", template, *_FLAGS[engine.name]
        settings = {"tenant_from": "header:x-team", "strict": 0, "console": "off"}
        with engine.launch(Path(name), kv_tokens, flags, **settings) as server:
            server.wait_until_ready()
            futures, resets, latest = list[Future[Served]](), [], dict[str, Future[Served]]()
            for turn in turns:
                if turn is None:
                    wait(futures)
                    engine.reset_cache(server).raise_for_status()
                    resets.append(time.monotonic())
                    continue
                wait(filter(None, [latest.get(turn.conversation)]))
                futures.append(pool.submit(send, server, turn, f"turn{len(futures)}x"))
                latest[turn.conversation] = futures[-1]
            served = [one.result() for one in futures]
            for step in server.worker.true_steps():
                for key, (tokens, *_) in step.rows.items():
                    if found := re.search(r"turn(\d+)x", key):
                        served[int(found[1])].steps.append((step.start, tokens))
            served.sort(key=lambda one: one.began_at)
            caches = [server.ended(one.request_id)["cache"] for one in served]
            return served, resets, caches, server.admin.get("/pulse/cache").json()


def send(server: Any, turn: Turn, name: str) -> Served:
    """The engine builds its own id from `name`."""
    body = {"model": MODEL, "messages": turn.messages, "max_tokens": 8, **server.call_options(name)}
    body |= {"tools": turn.tools} if turn.tools else {}
    headers = {"x-team": turn.tenant, "x-request-id": name}
    usage = server.post(request_headers=headers, **body).raise_for_status().json()["usage"]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Served(turn, name, usage["prompt_tokens"], cached, [])


def hit_ratio(served: list[Served]) -> float:
    return sum(one.cached_tokens for one in served) / sum(one.prompt_tokens for one in served)


def score(served: list[Served], caches: list[Any], truths: list[TrueMiss]) -> None:
    true, right = Counter[str](), Counter[str]()
    parts, evictors, unrelated = list[bool](), list[bool](), list[bool]()
    for one, cache, (counts, evicted_by) in zip(served, caches, truths, strict=True):
        true += counts
        right.update({kind: min(tokens, cache[kind]) for kind, tokens in counts.items()})
        if counts["changed"]:
            parts.append(cache["changed_at"] == one.turn.changed_at)
        else:
            unrelated.append(cache["changed"] > 0)
        # Less than a piece is not looked for.
        if counts["evicted"] >= 16:
            evictors.append(cache["evicted_by"] == evicted_by)
        is_off = any(abs(counts[kind] - cache[kind]) > 100 for kind in true)
        if os.environ.get("VERBOSE") and (is_off or (counts["evicted"] >= 16 and not evictors[-1])):
            print(f"    {one.turn.conversation} {one.turn.changed_at}: {dict(counts)} {evicted_by}")
            print(f"      {list(cache.values())[:8]}")
    row(
        f"missed tokens of {len(served)} requests", ", ".join(f"{n:,} {k}" for k, n in true.items())
    )
    at_least("their cause is right", right.total() / true.total(), 0.99)
    row("  of each kind", ", ".join(f"{right[kind] / n:.2%} {kind}" for kind, n in true.items()))
    at_least(f"the part is right, of {len(parts)} changes", sum(parts) / len(parts), 0.99)
    at_least(
        f"the tenant is right, of {len(evictors)} evictions", sum(evictors) / len(evictors), 0.98
    )
    target(
        f"called changed, of {len(unrelated)} others", 100 * sum(unrelated) / len(unrelated), 1, "%"
    )
