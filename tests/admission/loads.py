"""Seeded loads for the promise that adaptive admission is never worse than none, and its judge.

A load is data, so that the simulated engine and the real ones can be given the same.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from inferpulse_app.simulation.engine import EngineShape
from inferpulse_app.simulation.job import Ask
from tests.support.step_times import TIMINGS

BLOCK = 128
KEPT_THROUGHPUT = 0.97


class Client(NamedTuple):
    start_s: float
    # Makes its requests, each with the pause after its answer.
    turns: Callable[[], Iterator[tuple[Ask, float]]]
    retries: bool = False


@dataclass
class Load:
    shape: EngineShape
    timing: str
    tenants: dict
    clients: list[Client]
    seconds: float
    about: str = ""

    @property
    def grace_s(self):
        """After the last request, until it has met or missed its target."""
        return max(entry.get("first_token_target", 0) for entry in self.tenants.values()) + 0.5


@dataclass
class Outcome:
    """Of one request, from its first attempt."""

    ask: Ask
    sent_at: float
    was_refused: bool = False
    ttft_s: float = math.inf
    token_time_s: float = 0.0
    # Of its prompt and its output, within the load's time.
    tokens: int = 0
    prediction_error: float | None = None


def blocks(name, tokens, after=()):
    """Equal names after equal blocks are equal text."""
    found, mark = list(after), after[-1][0] if after else 0
    for start in range(0, tokens, BLOCK):
        mark = hash((mark, name, start)) % 2**63
        found.append((mark, min(BLOCK, tokens - start)))
    return found


class Team:
    """Makes one tenant's requests. `options` are those of an `Ask` that they all have."""

    def __init__(self, name, seed, prompts, outputs, limits="exact", shared=0, **options):
        self.name, self.seed, self.prompts, self.outputs = name, seed, prompts, outputs
        self.limits, self.options = limits, options
        self.number = random.Random(f"{name} {seed}").getrandbits(60)
        self.prefix = blocks(self.number, shared)

    def ask(self, rng, after=None, prompts=None):
        text = blocks(
            rng.getrandbits(60), rng.randint(*prompts or self.prompts), after or self.prefix
        )
        output, options = rng.randint(*self.outputs), dict(self.options)
        limit = {"exact": output, "absent": None, "large": 30_000}.get(self.limits)
        if self.limits == "mixed":
            output, limit = rng.choice([(4, 4), (output, 30_000), (output, None), (output, output)])
        if options.pop("images", False) and rng.random() < 0.3:
            options |= {"bytes_per_token": rng.choice([1, 12]), "preparation_s": rng.random() / 10}
        if options.get("operation") == "embeddings":
            output, limit = 1, None
        options.setdefault("bytes_per_token", rng.uniform(3.7, 4.3))
        options.setdefault("credential", self.number)
        return Ask(self.name, text, output, limit, **options)

    def at(self, times, retries=False):
        rng = random.Random(self.number)
        asks = [(time, self.ask(rng)) for time in times]
        return [Client(time, lambda ask=ask: iter([(ask, 0)]), retries) for time, ask in asks]

    def poisson(self, rate, seconds, start=0, retries=False):
        rng = random.Random(self.number + 1)
        times = itertools.accumulate(iter(lambda: rng.expovariate(rate), None), initial=start)
        return self.at(list(itertools.takewhile(lambda at: at < seconds, times))[1:], retries)

    def closed_loop(self, count, start=0):
        def turns(number):
            rng = random.Random(self.number + number)
            while True:
                yield self.ask(rng), 0.001

        return [Client(start + n / 1000, lambda n=n: turns(n), True) for n in range(count)]

    def agents(self, count, first, pauses_s, turns_each=1000):
        """Each turn repeats the conversation so far."""

        def turns(number):
            rng = random.Random(self.number + number)
            while True:
                ask = self.ask(rng, prompts=first)
                for _ in range(turns_each):
                    yield ask, rng.uniform(*pauses_s)
                    ask = self.ask(rng, ask.blocks)
                    if ask.prompt_tokens > 2 * first[1]:
                        break

        spread = pauses_s[1] / count
        return [Client(n * spread, lambda n=n: turns(n), True) for n in range(count)]


def random_load(seed, shape=None, timing=None, seconds=40):
    """One to three tenants, which together ask for a fifth of the engine to twice it."""
    rng = random.Random(seed)
    timing = timing or rng.choice(list(TIMINGS))
    is_real = shape is not None
    shape = shape or EngineShape(
        slots=rng.choice([8, 32, 128]),
        kv_tokens=rng.choice([40_000, 100_000, 400_000]),
        step_tokens=rng.choice([2048, 8192]),
        chunk_tokens=rng.choice([None, None, 512]),
        caches_prefixes=rng.random() < 0.85,
        mixes_prompts=rng.random() < 0.7,
        tokens_per_step=rng.choice([1, 1, 1, 3]),
    )
    priorities = rng.choice(
        [["normal"], ["normal"] * 2, *[["high", "low"]] * 3, ["high", "normal", "low"]]
    )
    usage, parts = rng.choice([0.2, 0.4, 0.6, 0.8, 1.2, 2]), [rng.uniform(1, 3) for _ in priorities]
    tenants, clients, about = {}, [], []
    for number, (priority, part) in enumerate(zip(priorities, parts, strict=True)):
        name, entry = f"team-{seed}-{number}", {"priority": priority}
        if rng.random() < {"high": 0.95, "normal": 0.8, "low": 0.3}[priority]:
            entry["first_token_target"] = rng.choice([0.5, 1, 2, 5])
        if rng.random() < 0.15:
            entry["token_time_target"] = rng.choice([0.02, 0.05])
        team = _random_team(rng, name, seed, is_real)
        share = usage * part / sum(parts)
        kind, own = _random_clients(rng, team, share, shape, TIMINGS[timing], seconds)
        tenants[name], clients = entry, clients + own
        about.append(f"{entry} {kind} {team.prompts} {team.outputs} {team.limits} {team.options}")
    if rng.random() < 0.3:
        claims = {"choices": rng.choice([1, 256]), "is_rejected": True, "credential": 1}
        rejected = Team(rng.choice([None, *tenants]), seed, (10, 30_000), (1, 9), "large", **claims)
        clients += rejected.poisson(2, seconds)
    return Load(shape, timing, tenants, clients, seconds, f"usage {usage}: " + "; ".join(about))


def _random_team(rng, name, seed, is_real):
    prompts = rng.choice([(20, 300), (200, 2000), (1000, 6000), (4000, 12_000)])
    outputs = rng.choice([(2, 20), (30, 200), (200, 600)])
    special = [
        {"choices": 4},
        *([] if is_real else [{"images": True}, {"operation": "embeddings"}]),
    ]
    options = rng.choice([{}, {}, {}, *special])
    limits = rng.choice(["exact", "absent", "large", "mixed"])
    return Team(name, seed, prompts, outputs, limits, rng.choice([0, 0, 1000, 6000]), **options)


def _random_clients(rng, team, share, shape, timing, seconds):
    """As many as take about that share of the engine."""
    sample = [team.ask(rng) for _ in range(8)]
    prompt = sum(team.prompts) / 2 + (0 if shape.caches_prefixes else len(team.prefix) * BLOCK)
    steps = sum(ask.output for ask in sample) / len(sample) / shape.tokens_per_step + 2
    choices, context = sample[0].choices, int(prompt + len(team.prefix) * BLOCK)
    fitting = max(min(shape.slots // choices, int(shape.kv_tokens / (prompt + steps))), 1)
    step_s = timing([(1, context, False)] * fitting * choices)
    each_s = timing([(int(prompt), 0, True)]) * prompt / max(prompt, 250) + steps * step_s / fitting
    rate, kind = (
        min(share / each_s, 25),
        rng.choice(["poisson", "poisson", "loop", "agents", "bursts"]),
    )
    if kind == "loop":
        return kind, team.closed_loop(min(math.ceil(share * fitting * 1.5), 64), rng.choice([0, 5]))
    if kind == "agents":
        team.prompts, first = (20, 400), team.prompts
        return kind, team.agents(min(math.ceil(rate * 4), 24), first, (1, 6), rng.choice([3, 30]))
    if kind == "bursts":
        times = [at for at in range(1, int(seconds) - 3, 12) for _ in range(math.ceil(rate * 4))]
        return kind, team.at([at + rng.random() / 5 for at in times], rng.random() < 0.5)
    return kind, team.poisson(rate, seconds, retries=rng.random() < 0.3)


class Score(NamedTuple):
    tokens: int
    refused: int
    # Of the requests that have a target, and of those of the best priority among them.
    judged: int
    met: int
    best_judged: int
    best_met: int


def score(load, outcomes):
    def has_met(one):
        entry = load.tenants[one.ask.tenant]
        is_prompt = one.ttft_s <= entry.get("first_token_target", math.inf)
        return is_prompt and one.token_time_s <= entry.get("token_time_target", math.inf)

    real = [one for one in outcomes if not one.ask.is_rejected]
    aiming = [name for name, entry in load.tenants.items() if len(entry) > 1]
    judged = [one for one in real if one.ask.tenant in aiming]
    top = next(iter(load.tenants.values()))["priority"]
    best = [one for one in judged if load.tenants[one.ask.tenant]["priority"] == top]
    counts = len(judged), sum(map(has_met, judged)), len(best), sum(map(has_met, best))
    return Score(_new_tokens(real), sum(one.was_refused for one in real), *counts)


def _new_tokens(outcomes):
    """A prefix counts once, however often it was sent or computed."""
    seen, total = set(), 0
    for one in (one for one in outcomes if one.tokens):
        total += max(one.tokens - sum(size for mark, size in one.ask.blocks if mark in seen), 0)
        seen.update(mark for mark, _ in one.ask.blocks)
    return total


def broken_promises(off, on, noise=0.0):
    """Two runs of one load never quite agree, so a count may fall short by chance: by two requests,
    or by 2% and that further `noise`."""

    def is_less(ours, theirs):
        return ours < theirs - max(2, (0.02 + noise) * theirs)

    if off.met == off.judged:
        checks = {
            "refused": on.refused > 0,
            "throughput": on.tokens < (KEPT_THROUGHPUT - noise) * off.tokens,
        }
    else:
        # A client that waits for each answer sends more or fewer, so the best are judged by share.
        best = on.best_met / max(on.best_judged, 1) * off.best_judged
        checks = {
            "best priority": is_less(max(best, on.best_met), off.best_met),
            "goodput": is_less(on.met, off.met),
        }
    return [name for name, is_broken in checks.items() if is_broken]
