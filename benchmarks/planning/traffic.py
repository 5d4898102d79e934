"""The traffic that plans are tried on, as (time, `Ask`), and a client that sends it."""

import asyncio
import functools
import itertools
import json
import os
import random
import time
from pathlib import Path

import aiohttp

from benchmarks import agents, traces
from inferpulse_app.simulation.job import Ask
from tests.admission.loads import Team, blocks
from tests.support.engine_server import MODEL

Arrivals = list[tuple[float, Ask]]
_CONVERSATIONS, _LONGEST_PAUSE_S = 24, 60


def named(name: str, skip_s: float = 600) -> Arrivals:
    """`conv`, `code`, both as `mixed`, `small` for the CPU, or `agents`."""
    if name == "agents":
        return _agents()
    parts = {"mixed": ("conv", "code"), "small": ("conv",)}.get(name, (name,))
    shrunk = 8 if name == "small" else 1
    found = sorted(one for part in parts for one in traces.arrivals(part, 3600 - skip_s, skip_s))
    sizes = ((one.prompt // shrunk + 1, one.output // shrunk + 1) for one in found)
    return [
        (one.at - found[0].at, Ask(one.tenant, blocks(number, prompt), output, output))
        for number, (one, (prompt, output)) in enumerate(zip(found, sizes, strict=True))
    ]


def _agents() -> Arrivals:
    """A turn comes at its recorded pause after the last, and does not wait for an answer."""
    if (folder := os.environ.get("TRACES")) is None:
        team = Team("conv", 0, (20, 600), (10, 80))
        clients = team.agents(_CONVERSATIONS, (4000, 10_000), (1, 25))
        conversations = [client.turns() for client in clients]
    else:
        paths = sorted(Path(folder, "agent_traces").glob("*.json"))[:_CONVERSATIONS]
        conversations = list(map(agents.traced_turns, paths))
    found, rng = [], random.Random(0)
    for turns in conversations:
        at = rng.uniform(0, 240)
        for ask, pause_s in itertools.islice(turns, 80):
            found.append((at, ask))
            at += 10 + min(pause_s, _LONGEST_PAUSE_S)
    return sorted(found, key=lambda one: one[0])


def send(url: str, arrivals: Arrivals, scale: float, *, ignore_eos: bool) -> tuple[float, float]:
    """Each call has other tokens. Returns the range of Unix times in which they arrived."""
    salt = random.getrandbits(32)
    tokens = functools.cache(lambda mark, size: _token_ids(hash((salt, mark)), size))

    def body(ask: Ask) -> bytes:
        # Greedy, since SGLang would take longer to sample on a CPU than a step is meant to last.
        fields = {"model": MODEL, "max_tokens": ask.output, "temperature": 0}
        text = json.dumps({**fields, "ignore_eos": ignore_eos})[:-1]
        return f'{text}, "prompt": [{",".join(itertools.starmap(tokens, ask.blocks))}]}}'.encode()

    bodies = [body(ask) for _, ask in arrivals]

    async def send_all() -> None:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(url, connector=connector) as session:
            began = time.monotonic() + 0.2

            async def arrive(at: float, ask: Ask, data: bytes) -> None:
                await asyncio.sleep(began + at / scale - time.monotonic())
                headers = {"x-team": ask.tenant or "", "content-type": "application/json"}
                async with session.post("/v1/completions", data=data, headers=headers) as response:
                    response.raise_for_status()
                    await response.read()

            await asyncio.gather(
                *(arrive(*one, b) for one, b in zip(arrivals, bodies, strict=True))
            )

    since = time.time()
    asyncio.run(send_all())
    return since, time.time()


def _token_ids(seed: int, count: int) -> str:
    return ",".join(map(str, random.Random(seed).choices(range(1000, 40_000), k=count)))
