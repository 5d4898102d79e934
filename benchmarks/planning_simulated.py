"""`plan` on many seeded loads, where the truth is the simulated node; and the speed of a plan.

The scheduler is the same on both sides, so the errors are those of step times that are fitted at
half the load.
"""

import gc
import os
import random
import statistics
import time

from benchmarks import traces
from benchmarks.planning import traffic
from benchmarks.report import at_least, percentile, row, target
from inferpulse_app.planning.plan import Question, make_plan
from inferpulse_app.planning.study import Study
from inferpulse_app.simulation.engine import EngineShape
from tests.planning.recording import really, record, true_limit
from tests.support.step_times import TIMINGS, card

_GATES = {
    "no limit": {},
    "a fixed limit": {"max_concurrent": 64, "max_queue": 100},
    "adaptive admission": {"admission": "adaptive"},
}


def run() -> None:
    print(f"  {traces.describe()}")
    gc.set_threshold(200_000)  # as the command does
    if "accuracy" in (parts := os.environ.get("PARTS", "accuracy,speed")):
        _accuracy(int(os.environ.get("LOADS", "80")))
    if "speed" in parts:
        _speed()


def _accuracy(loads: int) -> None:
    named = {name: traffic.named(name, 0) for name in ("conv", "code", "mixed")}
    errors: dict[str, list[float]] = {
        "max_scale": [],
        "median total time": [],
        "p90 first token": [],
    }
    inside = withheld = 0
    for seed in range(100, 100 + loads):
        rng, timing = random.Random(seed), list(TIMINGS.values())[seed % len(TIMINGS)]
        trace, start = named[rng.choice(list(named))], rng.randrange(6000)
        arrivals = [(at - trace[start][0], ask) for at, ask in trace[start : start + 1200]]
        shape = EngineShape(
            rng.choice([8, 16, 64, 256]),
            rng.choice([60_000, 400_000]),
            rng.choice([2048, 8192]),
            mixes_prompts=rng.random() < 0.6,
        )
        settings = {"first_token_target": rng.choice([1.0, 2.0, 5.0])}
        if not (limit := true_limit(arrivals, shape, timing, **settings)):
            continue
        recorded = record(arrivals, shape, timing, limit / 2, **settings)
        plan = make_plan([recorded], Question(scale=1.8), lambda _: None)
        if plan["withheld"]:
            withheld += 1
            continue
        found, real = plan["max_scale"], really(arrivals, shape, timing, 0.9 * limit, **settings)
        inside += found["low"] <= 2 <= found["high"]
        errors["max_scale"].append(found["estimate"] / 2 - 1)
        for name, measure, p in (
            ("median total time", "duration_s", 50),
            ("p90 first token", "ttft_s", 90),
        ):
            errors[name].append(
                plan["predicted"][measure][f"p{p}"] / real.percentile(measure, p) - 1
            )
    row("loads answered, and withheld", f"{len(errors['max_scale'])}, {withheld}")
    at_least("the limit is inside the range", inside / len(errors["max_scale"]), 0.9)
    for (name, found), most in zip(errors.items(), (10, 5, 10), strict=True):
        sizes = [100 * abs(error) for error in found]
        spread = f"p90 {percentile(sizes, 0.9):.1f}%, worst {max(sizes):.1f}%"
        row(f"{name}: within {most}%", f"{sum(size <= most for size in sizes)}; {spread}")
        target("  median error", statistics.median(sizes), most, "%")


def _speed() -> None:
    """An hour of both traces, on a node that they overload at their peaks."""
    arrivals = traffic.named("mixed", 0)
    for label, settings in _GATES.items():
        recorded = record(
            arrivals, EngineShape(64, 400_000), card, first_token_target=1, **settings
        )
        study, began = Study([recorded], lambda _: None), time.process_time()
        requests = len(study.as_recorded.results)
        speed = arrivals[-1][0] / (time.process_time() - began)
        at_least(f"{label}: {requests:,} requests, times real time", speed, 400)
        began = time.process_time()
        make_plan([recorded], Question(), lambda _: None)
        target("  a whole plan", time.process_time() - began, 30, " s")
