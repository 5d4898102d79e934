"""Plays arrivals on a batching engine that shares no code with the simulated one."""

import random
from types import SimpleNamespace

from tests.steps.own_engine import OwnEngine
from tests.support.step_times import other_coefficients


def start(serve, clock, slots=4, timing=other_coefficients, **settings):
    engine = OwnEngine(serve, clock, slots=slots, timing=timing, **settings)
    engine.node.pulse.engine.describe(step_tokens=engine.budget)
    return engine


def arrivals(rate, count=60, seed=0):
    rng, at = random.Random(seed), 0.0
    sizes = ((rng.randint(50, 3000), rng.randint(4, 20)) for _ in range(count))
    return [(at := at + rng.expovariate(rate), *size) for size in sizes]


def play(engine, arrivals, scale=1.0, slowed=1.0):
    """A request that is due during a step is sent at its own time, and waits for the next."""
    clock, due, jobs = engine.clock, list(arrivals), []
    began = clock.monotonic()

    def advance(seconds):
        end = clock.monotonic() + seconds
        while due and (at := began + due[0][0] / scale) <= end + 1e-9:
            clock.advance(max(at - clock.monotonic(), 0))
            jobs.append(engine.send(*due.pop(0)[1:], tenant="chat"))
        clock.advance(max(end - clock.monotonic(), 0))

    engine.clock = SimpleNamespace(advance=advance)
    while due or engine.running or engine.waiting:
        if engine.running or engine.waiting:
            engine.step(slowed=slowed)
        else:
            advance(began + due[0][0] / scale - clock.monotonic())
    engine.clock = clock
    return jobs
