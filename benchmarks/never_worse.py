"""Adaptive admission on and off, over seeded loads: on the simulated engine, and on real ones."""

import os
import statistics
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import count, islice

from benchmarks.report import row, target
from benchmarks.sharing import playing
from inferpulse_app.simulation.engine import EngineShape
from tests.admission.loads import Load, Score, broken_promises, random_load, score
from tests.admission.simulation import simulate

MODES = ("fixed", "adaptive")
# None of these was looked at while the policy was written.
SIMULATED = range(10_000, 10_000 + int(os.environ.get("LOADS", "2000")))
REAL_LOADS, REAL_S = 12, 20
SHAPE, TIMING = EngineShape(32, 98_304), "other_coefficients"
# Two runs of one load on a real engine differ by about this much more than two simulated ones.
REAL_NOISE = 0.03


def run() -> None:
    for part in os.environ.get("PARTS", "simulated,vllm,sglang").split(","):
        print(f"\n  {part}", flush=True)
        if part == "simulated":
            with ProcessPoolExecutor() as pool:
                summarize(list(pool.map(simulate_seed, SIMULATED, chunksize=10)))
        else:
            compare_with_simulation(part)


def simulate_seed(seed: int) -> tuple[Score, ...]:
    return simulated(random_load(seed))


def simulated(load: Load) -> tuple[Score, ...]:
    return tuple(score(load, simulate(load, mode).outcomes) for mode in MODES)


def summarize(pairs: list[tuple[Score, ...]]) -> None:
    easy = [(off, on) for off, on in pairs if off.met == off.judged]
    hard = [(off, on) for off, on in pairs if off.met < off.judged]
    for label, group in (("off meets every target", easy), ("off misses some", hard)):
        broken = [found for off, on in group if (found := broken_promises(off, on))]
        target(f"{label}: broken, of {len(group)} loads", len(broken), 0)
        row("  by kind", str(dict(Counter(name for found in broken for name in found))))
    kept = statistics.mean(on.tokens / max(off.tokens, 1) for off, on in easy)
    row("throughput kept, where off meets every target", f"{kept:.3f}")
    gain = sum(on.met for _, on in hard) / sum(off.met for off, _ in hard)
    row("goodput over off's, where it misses some", f"{gain:.2f}")


def compare_with_simulation(engine: str) -> None:
    shape = SHAPE._replace(mixes_prompts=engine == "vllm")
    candidates = ((seed, random_load(seed, shape, TIMING, REAL_S)) for seed in count(20_000))
    chosen = dict(islice((pair for pair in candidates if has_backlog(pair[1])), REAL_LOADS))
    loads, real = list(chosen.values()), {}
    for mode in MODES:
        with playing.started(engine, shape, TIMING, mode) as player:
            real[mode] = [score(load, player.play(load)) for load in loads]
    broken, gaps = 0, []
    for seed, load, off, on in zip(chosen, loads, *real.values(), strict=True):
        model = simulated(load)
        found = broken_promises(off, on, REAL_NOISE)
        row(f"load {seed}", f"{_brief(off, on)}; simulated {_brief(*model)}  {' '.join(found)}")
        broken += bool(found)
        gaps += [
            abs(_share(a) - _share(b)) for a, b in zip((off, on), model, strict=True) if a.judged
        ]
    target(f"broken, of {len(loads)} loads", broken, 0)
    row("the simulation's share on target is off by", f"{statistics.mean(gaps):.1%} on average")


def has_backlog(load: Load) -> bool:
    """Where nothing waits, admission has nothing to decide."""
    started = (job for job in simulate(load, "fixed").jobs if job.began_at is not None)
    return sum(job.began_at - job.sent_at > 0.2 for job in started) >= 10


def _share(one: Score) -> float:
    return one.met / max(one.judged, 1)


def _brief(off: Score, on: Score) -> str:
    counts = f"met {off.met}/{off.judged} -> {on.met}/{on.judged}, refused {on.refused}"
    return f"{counts}, tokens {on.tokens / max(off.tokens, 1):.2f}"
