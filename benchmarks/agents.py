"""Agents beside a flood that would evict their conversations from the prefix cache."""

import json
import os
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.report import at_least, row, target
from benchmarks.sharing import playing
from benchmarks.sharing.servers import TARGETS_S, TENANTS
from inferpulse_app.simulation.engine import EngineShape
from inferpulse_app.simulation.job import Ask
from tests.admission.loads import BLOCK, Client, Load, Outcome, Team, blocks

SHAPE, TIMING = EngineShape(32, 98_304), "slow_prefill"
SECONDS, TRACED_S = 70, 150
# The settings are those of `sharing` and `overload`, where this tenant has a target of 1 s.
AGENT = "conv"
# A trace's prompts are cut to an eighth, and each of its hashes stands for 64 tokens.
_SCALE, _HASHED = 8, 64


def run() -> None:
    for engine in os.environ.get("ENGINES", ",".join(playing.ENGINES)).split(","):
        print(f"\n  {engine}", flush=True)
        with playing.started(engine, SHAPE, TIMING, "fixed") as player:
            by_hand = {count: player.play(steady(count)) for count in (1, 2, 3)}
            for count, outcomes in by_hand.items():
                show(f"no admission, {count} batch clients", outcomes)
            show("no admission, traced agents", player.play(traced()))
        best = max(by_hand.values(), key=lambda found: (min(on_target(found), 0.97), batch(found)))
        with playing.started(engine, SHAPE, TIMING, "adaptive") as player:
            ours = player.play(steady(3))
            judge("adaptive, 3 batch clients", ours, 0.97)
            at_least("  batch tokens / the best cap's", batch(ours) / batch(best), 0.9)
        with playing.started(engine, SHAPE, TIMING, "adaptive") as player:
            judge("adaptive, traced agents", player.play(traced()), 0.95)


def flood(count: int) -> list[Client]:
    return Team("batch", count, (5000, 5000), (50, 100)).closed_loop(count)


def steady(count: int) -> Load:
    agents = Team(AGENT, count, (50, 100), (30, 60)).agents(4, (12_000, 12_000), (9, 9))
    return Load(SHAPE, TIMING, TENANTS, flood(count) + agents, SECONDS)


def traced(first: int = 0) -> Load:
    """Eight conversations from their middle on, with the pauses that their agents made."""
    if (folder := os.environ.get("TRACES")) is None:
        agents = Team(AGENT, 0, (20, 600), (10, 80)).agents(8, (4000, 10_000), (1, 25))
    else:
        paths = sorted(Path(folder, "agent_traces").glob("*.json"))[first : first + 8]
        agents = [
            Client(2 * n, lambda path=path: traced_turns(path), True)
            for n, path in enumerate(paths)
        ]
    return Load(SHAPE, TIMING, TENANTS, flood(8) + agents, TRACED_S)


def traced_turns(path: Path) -> Iterator[tuple[Ask, float]]:
    requests, each = json.loads(path.read_bytes())["requests"], BLOCK * _SCALE // _HASHED
    for request, following in zip(
        requests[len(requests) // 2 :], requests[len(requests) // 2 + 1 :], strict=False
    ):
        ids, text, output = request["hash_ids"], [], request["out"] // _SCALE + 2
        for at in range(0, len(ids), each):
            part = ids[at : at + each]
            text = blocks(hash((int(path.stem[-4:]), *part)), len(part) * _HASHED // _SCALE, text)
        yield Ask(AGENT, text, output, output), following.get("think_time") or 0


def turns(outcomes: list[Outcome]) -> list[Outcome]:
    return [one for one in outcomes if one.ask.tenant == AGENT]


def later_turns(outcomes: list[Outcome]) -> list[Outcome]:
    """A conversation's first turn here has nothing in the cache to keep."""
    seen, later = set(), []
    for one in turns(outcomes):
        later += [one] * (one.ask.blocks[0][0] in seen)
        seen.add(one.ask.blocks[0][0])
    return later


def on_target(outcomes: list[Outcome]) -> float:
    return statistics.mean(one.ttft_s <= TARGETS_S[AGENT] for one in later_turns(outcomes))


def batch(outcomes: list[Outcome]) -> int:
    return sum(one.tokens for one in outcomes if one.ask.tenant == "batch")


def show(label: str, outcomes: list[Outcome]) -> None:
    met = [one.ttft_s <= TARGETS_S[AGENT] for one in turns(outcomes)]
    shares = f"{on_target(outcomes):.0%} of later turns on target, {sum(met)} of all {len(met)}"
    row(label, f"{shares}; {batch(outcomes):,} batch tokens")


def judge(label: str, outcomes: list[Outcome], wanted: float) -> None:
    show(label, outcomes)
    at_least("  later turns on target", on_target(outcomes), wanted)
    errors = [one.prediction_error for one in turns(outcomes) if one.prediction_error is not None]
    target("  prediction error for the agents", 100 * statistics.median(errors), 10, "%")
